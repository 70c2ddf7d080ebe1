"""`generate`, then a policy-gradient step, all in bf16 with fused AdamW. It keeps no fp32 masters."""

from collections.abc import Iterator
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.workload import LEARNING_RATE, Step, Workload

_MICRO_BATCH_TOKENS = 12_288


def steps(workload: Workload, compiled: bool) -> Iterator[Step]:
    """With a static cache, `generate` compiles its decoding pass and replays it as a CUDA graph."""
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.bfloat16).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": workload.new_tokens, "pad_token_id": 0}
    options |= {"cache_implementation": "static"} if compiled else {}
    at_once = max(1, _MICRO_BATCH_TOKENS // (workload.prompt_tokens + workload.new_tokens))
    for step in range(workload.steps):
        prompts = workload.prompt_ids(step).repeat_interleave(workload.group_size, 0).cuda()
        start = _now()
        sequences = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        sampled = _now()
        assert sequences.shape[1] == workload.prompt_tokens + workload.new_tokens
        advantages = torch.randn(len(sequences), 1, device="cuda")
        for part, advantage in zip(sequences.split(at_once), advantages.split(at_once), strict=True):
            logits = model(part[:, :-1], use_cache=False, logits_to_keep=workload.new_tokens).logits
            logprobs = logits.log_softmax(2).gather(2, part[:, -workload.new_tokens :, None])[..., 0]
            (-(advantage * logprobs).mean() * len(part) / len(sequences)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield Step(sampled - start, _now() - sampled, float("nan"))


def _now() -> float:
    torch.cuda.synchronize()
    return perf_counter()
