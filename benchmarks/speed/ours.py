"""posttrain, through its public functions."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import posttrain
from benchmarks.speed import rewards
from benchmarks.speed.workload import LEARNING_RATE, Batch, Record, Timing, Workload


def sample(workload: Workload, batches: list[Batch], record: Record, quant: str) -> None:
    policy = posttrain.Policy.load(workload.model, quant=quant)
    policy.sample([batches[0].prompts[0].messages], n=workload.samples, max_new_tokens=4)  # warm-up
    for batch in batches:
        start = perf_counter()
        rollouts = policy.sample(
            [prompt.messages for prompt in batch.prompts],
            n=workload.samples,
            max_new_tokens=workload.new_tokens,
            temperature=workload.temperature,
            seed=batch.repeat,
            ignore_eos=workload.forced_length,
        )
        record(batch, Timing(perf_counter() - start, sum(len(rollout.token_ids) for rollout in rollouts)))


def decode(workload: Workload, batches: list[Batch], record: Record, quant: str) -> None:
    sample(replace(workload, forced_length=True), batches, record, quant)


def step(
    workload: Workload, batches: list[Batch], record: Record, train_every_group: bool = False, **settings: Any
) -> None:
    """The exactness check that `rl` starts with is the warm-up."""
    if train_every_group:
        settings["reward"] = f"{rewards.__file__}:{rewards.never_equal.__name__}"
    if workload.forced_length:
        settings["ignore_eos"] = True
    rows = [{"question": p.question, "answer": p.answer} for batch in batches for p in batch.prompts]
    with TemporaryDirectory() as folder:
        data, out = Path(folder, "problems.jsonl"), Path(folder, "run")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        posttrain.rl(
            model=workload.model,
            data=str(data),
            out=str(out),
            steps=len(batches),
            prompts_per_step=workload.prompts,
            group_size=workload.samples,
            max_new_tokens=workload.new_tokens,
            temperature=workload.temperature,
            lr=LEARNING_RATE,
            seed=batches[0].repeat,
            shuffle=False,
            **settings,
        )
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    kept = ("rollout_seconds", "update_seconds", "trained_tokens", "mismatch_max", "reward")
    for batch, metrics in zip(batches, steps, strict=True):
        record(batch, Timing(metrics["seconds"], metrics["completion_tokens"], {k: metrics[k] for k in kept}))
