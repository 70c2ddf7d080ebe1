"""TRL's GRPOTrainer: one optimiser step for each batch of samples, with no reference model."""

import gc
from collections.abc import Iterable
from dataclasses import replace
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speed import rewards
from benchmarks.speed.peer_generate import DTYPES, generation_settings
from benchmarks.speed.workload import LEARNING_RATE, Batch, Prompt, Record, Timing, Workload

# Enough rows for full-speed products. More only adds padding and memory.
MICRO_BATCH_TOKENS = 900


def step(workload: Workload, batches: list[Batch], record: Record, precision: str) -> None:
    warm_up = replace(workload, prompts=1, samples=2, new_tokens=2)
    _train(warm_up, [Batch(0, batches[0].prompts[:1])], lambda *_: None, precision)
    gc.collect()  # or the first trainer's model would count towards the peak
    _train(workload, batches, record, precision)


class _Stopwatch(TrainerCallback):
    """Times each step. The reward is asked for between sampling and learning, which splits the two."""

    def __init__(self, batches: Iterable[Batch], record: Record, micro_batch: int) -> None:
        self.batches, self.record, self.micro_batch = iter(batches), record, micro_batch

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.batch = next(self.batches)
        self.start = perf_counter()

    def reward(self, prompts: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float]:
        self.rollout_seconds = perf_counter() - self.start
        if {messages[0]["content"] for messages in prompts} != {p.question for p in self.batch.prompts}:
            raise RuntimeError("TRL drew other prompts than this repeat's")
        self.tokens = sum(map(len, completion_ids))
        self.rewards = rewards.correct(**columns)
        return self.rewards

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = perf_counter() - self.start
        details = {
            "rollout_seconds": self.rollout_seconds,
            "update_seconds": seconds - self.rollout_seconds,
            "trained_tokens": self.tokens,
            "reward": sum(self.rewards) / len(self.rewards),
            "micro_batch": self.micro_batch,
        }
        self.record(self.batch, Timing(seconds, self.tokens, details))


def _train(workload: Workload, batches: list[Batch], record: Record, precision: str) -> None:
    prompts = [prompt for batch in batches for prompt in batch.prompts]
    micro_batch = _micro_batch(workload, prompts)
    stopwatch = _Stopwatch(batches, record, micro_batch)
    with TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": DTYPES[precision], "device_map": None, "use_safetensors": True},
            use_cpu=True,
            bf16=precision == "bf16",
            gradient_checkpointing=False,
            beta=0.0,
            pad_to_multiple_of=None,  # the default pads prompts and responses to 128, for cuDNN's sake
            optim="adamw_torch_fused",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=len(batches),
            num_generations=workload.samples,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=workload.prompts * workload.samples // micro_batch,
            max_completion_length=workload.new_tokens,
            temperature=workload.temperature,
            generation_kwargs=generation_settings(workload),
            shuffle_dataset=False,
            seed=batches[0].repeat,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model=workload.model,
            args=config,
            train_dataset=Dataset.from_list([{"prompt": p.messages, "answer": p.answer} for p in prompts]),
            reward_funcs=stopwatch.reward,
            callbacks=[stopwatch],
        ).train()


def _micro_batch(workload: Workload, prompts: list[Prompt]) -> int:
    length = sum(len(prompt.token_ids) for prompt in prompts) // len(prompts) + workload.new_tokens
    most = max(MICRO_BATCH_TOKENS // length, 1)
    return max(size for size in range(1, most + 1) if workload.prompts * workload.samples % size == 0)
