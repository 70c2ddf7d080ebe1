"""A random model of a real one's shape, and prompts for it. Every response runs to the length limit."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

SHAPES = {
    "Qwen3-0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28},
    "Qwen3-1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28},
    "Qwen3-4B": {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
    },
}
_SHARED = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
VOCABULARY = 151_936
LEARNING_RATE = 1e-6


class Step(NamedTuple):
    sampling_seconds: float
    learning_seconds: float
    mismatch_max: float


@dataclass(frozen=True)
class Workload:
    model: Path
    prompts: int
    group_size: int
    prompt_tokens: int
    new_tokens: int
    steps: int

    def prompt_ids(self, step: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(step)
        return torch.randint(VOCABULARY, (self.prompts, self.prompt_tokens), generator=generator)


def save_model(shape: str, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = Qwen3Config(vocab_size=VOCABULARY, **_SHARED | SHAPES[shape])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
