"""`generate` from transformers, with every sample in one batch."""

from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.workload import Batch, Record, Timing, Workload

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def generation_settings(workload: Workload) -> dict[str, Any]:
    """Shared with TRL, which samples through `generate`."""
    return {
        "do_sample": True,
        "temperature": workload.temperature,
        "top_k": 0,
        "top_p": 1.0,
        "max_new_tokens": workload.new_tokens,
        "min_new_tokens": workload.new_tokens if workload.forced_length else None,
        "cache_implementation": "static",  # the default cache is copied whole at every token
    }


def sample(workload: Workload, batches: list[Batch], record: Record, precision: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(
        workload.model, dtype=DTYPES[precision], attn_implementation="sdpa", use_safetensors=True
    )

    @torch.inference_mode()
    def generate(prompts: list[list[int]], settings: dict[str, Any]) -> torch.Tensor:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        ids: torch.Tensor = model.generate(**inputs, **settings, num_return_sequences=workload.samples)
        return ids[:, inputs.input_ids.shape[1] :]

    settings = generation_settings(workload)
    generate([batches[0].prompts[0].token_ids[-4:]], settings | {"max_new_tokens": 4, "min_new_tokens": 4})
    for batch in batches:
        torch.manual_seed(batch.repeat)
        start = perf_counter()
        completions = generate([prompt.token_ids for prompt in batch.prompts], settings)
        seconds = perf_counter() - start
        record(batch, Timing(seconds, useful_tokens(completions, model.generation_config.eos_token_id)))


def useful_tokens(completions: torch.Tensor, end_ids: int | list[int]) -> int:
    """Tokens up to and including each row's first end token; the rest is padding."""
    is_end = torch.isin(completions, torch.tensor(end_ids))
    return int((is_end.cumsum(dim=1) == is_end).sum())
