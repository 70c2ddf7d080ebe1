"""The steps of `posttrain rl`, without its checkpoints."""

import json
from collections.abc import Iterator

import torch

from benchmarks.gpu.workload import LEARNING_RATE, Step, Workload
from benchmarks.speed import rewards
from posttrain.train.rl import RLTrainer
from posttrain.train.settings import RLSettings


def steps(workload: Workload, quant: str) -> Iterator[Step]:
    prompts = torch.cat([workload.prompt_ids(step) for step in range(workload.steps)]).tolist()
    rows = [{"question": " ".join(map(str, ids)), "answer": "1"} for ids in prompts]
    (data := workload.model / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = RLSettings(
        model=str(workload.model),
        data=str(data),
        dry_run=True,
        quant=quant,
        prompt_format="{question}",
        prompts_per_step=workload.prompts,
        group_size=workload.group_size,
        max_new_tokens=workload.new_tokens,
        temperature=1.0,
        ignore_eos=True,
        lr=LEARNING_RATE,
        reward=f"{rewards.__file__}:{rewards.never_equal.__name__}",
    )
    trainer = RLTrainer(settings)
    trainer.prepare()
    trainer.load()
    for _ in range(workload.steps):
        metrics, _ = trainer.step()
        assert metrics["trained_tokens"] == workload.prompts * workload.group_size * workload.new_tokens
        yield Step(metrics["rollout_seconds"], metrics["update_seconds"], metrics["mismatch_max"])
