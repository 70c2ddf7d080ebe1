"""Memory plans for real models on real cards, which need neither."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from posttrain.model import ModelSize
from posttrain.train import memory
from posttrain.train.settings import RLSettings

# The width, the MLP's width, the layers and the heads, from each model's config.json.
QWEN3 = {"0.6B": (1024, 3072, 28, 16), "1.7B": (2048, 6144, 28, 16), "4B": (2560, 9728, 36, 32)}
QWEN3["8B"] = (4096, 12288, 36, 32)
LORA = {"lora_rank": 16}
PACKED = LORA | {"lora_base": "packed", "quant": "w4a16"}


@pytest.fixture
def plan(monkeypatch, triton_backend):
    def make(name, gb, **flags):
        card = SimpleNamespace(device=torch.device("cuda"), sizes=triton_backend.sizes)
        monkeypatch.setattr(memory, "backend", lambda: card)
        monkeypatch.setattr(memory, "free_bytes", lambda: gb * 1e9)
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        shape = dict(zip(names, QWEN3[name], strict=True))
        config = Qwen3Config(**shape, num_key_value_heads=8, tie_word_embeddings=name != "8B")
        with torch.device("meta"):
            size = ModelSize.of(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
        job = {"model": name, "data": "rows", "dry_run": True, "prompts_per_step": 32, "max_new_tokens": 4096}
        return size, memory.plan_rl(size, RLSettings(**job | flags), 256)

    return make


@pytest.mark.parametrize(
    ("name", "gb", "flags", "bytes_a_weight"),
    [
        *((name, 80, {}, 13.06) for name in ("0.6B", "1.7B", "4B")),
        ("8B", 80, LORA, 3.06),
        ("0.6B", 24, {}, 13.06),
        ("1.7B", 24, LORA, 3.06),
        *((name, 24, PACKED, 0.56) for name in ("4B", "8B")),
    ],
    ids=str,
)
def test_the_cache_gets_most_of_what_the_weights_leave(plan, name, gb, flags, bytes_a_weight):
    size, chosen = plan(name, gb, **flags)
    cache = chosen.cache_slots * 2 * QWEN3[name][2] * 8 * 128 * 2
    left = 0.9 * gb * 1e9 - bytes_a_weight * size.parameters
    assert left / 2 <= cache < left
    assert chosen.takes_turns and chosen.peak_bytes <= 0.9 * gb * 1e9


def test_a_cache_that_fits_beside_the_learner_is_kept(plan, caplog):
    assert not plan("0.6B", 80, max_new_tokens=256)[1].takes_turns
    assert "at once" not in caplog.text


def test_a_run_that_can_decode_little_of_its_batch_says_so(plan, caplog):
    plan("0.6B", 24)
    assert "of 256 responses at once" in caplog.text and "--lora-rank 16" in caplog.text
