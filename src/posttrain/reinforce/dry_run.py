"""`posttrain rl --dry-run`: one short step, to see whether a run is worth starting."""

from dataclasses import dataclass, replace
from datetime import timedelta
from textwrap import indent, shorten
from time import perf_counter
from typing import Any

from posttrain.core import progress
from posttrain.core.statistics import Interval, with_interval
from posttrain.reinforce import health
from posttrain.reinforce.evaluation import Evaluation
from posttrain.reinforce.job import Job
from posttrain.reinforce.samples import Sample
from posttrain.reinforce.trainer import Trainer
from posttrain.training.journal import Metrics
from posttrain.training.memory import GB

TRIAL_PROMPTS = 8


@dataclass(frozen=True)
class DryRunResult:
    prompts: int
    pass_rate: float
    interval: Interval
    reward: float | None
    groups_with_signal: float
    cut_off: float
    no_answer: float
    mismatch_max: float
    seconds_per_step: float
    expected_seconds: float
    """If every step is like the trial's. Evaluations are not counted."""
    longest_seconds: float
    """If every group has signal, and responses stay as long as they are."""
    expected_memory_gb: float
    warnings: list[str]
    samples: list[dict[str, Any]]

    def __str__(self) -> str:
        lines = [
            f"Pass rate on {self.prompts} problems: {with_interval(self.pass_rate, self.interval)}",
            f"Groups with any signal: {self.groups_with_signal:.0%}",
            f"Responses cut off: {self.cut_off:.0%}; with no answer: {self.no_answer:.0%}",
            f"Expected time: {timedelta(seconds=round(self.expected_seconds))}, at "
            f"{self.seconds_per_step:.1f} s a step",
            f"If every group comes to have signal: {timedelta(seconds=round(self.longest_seconds))}",
            f"Expected memory: at most about {self.expected_memory_gb:.1f} GB",
        ]
        return "\n\n".join([*map(_shown, self.samples), "\n".join(lines), *self.warnings])


def dry_run(job: Job) -> DryRunResult:
    settings = job.settings
    prompts = min(settings.prompts_per_step, TRIAL_PROMPTS)
    with progress.task("Trying one step"):
        trainer = Trainer(replace(job, settings=settings.model_copy(update={"prompts_per_step": prompts})))
        metrics, samples = trainer.step()
    passes = Evaluation.of(samples, settings.group_size)
    scale = settings.prompts_per_step / prompts
    seconds, untrained = scale * metrics["seconds"], metrics["completion_tokens"] - metrics["trained_tokens"]
    longest = seconds + scale * untrained * _seconds_to_train_a_token(
        trainer, metrics, samples[: settings.group_size]
    )
    ranked = sorted(samples, key=lambda sample: sample.reward or 0)
    return DryRunResult(
        prompts=passes.rows,
        pass_rate=passes.accuracy,
        interval=passes.interval,
        reward=metrics["reward"],
        groups_with_signal=1 - metrics["equal_groups"],
        cut_off=metrics["cut_off"],
        no_answer=metrics["no_answer"],
        mismatch_max=metrics["mismatch_max"],
        seconds_per_step=seconds,
        expected_seconds=seconds * settings.steps,
        longest_seconds=longest * settings.steps,
        expected_memory_gb=job.plan.peak_bytes / GB,
        warnings=list(health.warnings([metrics], window=1).values()),
        samples=[
            sample.record() for sample in dict.fromkeys([ranked[-1], ranked[len(ranked) // 2], ranked[0]])
        ],
    )


def _seconds_to_train_a_token(trainer: Trainer, metrics: Metrics, group: list[Sample]) -> float:
    if metrics["trained_tokens"]:
        return metrics["update_seconds"] / metrics["trained_tokens"]
    start = perf_counter()
    trainer.learner.backward([sample.rollout for sample in group], lambda _, logprobs: logprobs.sum())
    return (perf_counter() - start) / sum(len(sample.rollout.token_ids) for sample in group)


def _shown(sample: dict[str, Any]) -> str:
    ending = "cut off" if sample["finish_reason"] == "length" else "finished"
    return "\n".join(
        [
            f"Prompt: {shorten(sample['prompt'], 300)}",
            indent(sample["response"].strip(), "  | ", lambda _: True),
            f"Reward {sample['reward']}; {ending}; its answer {sample['extracted']!r}, the gold "
            f"{sample['answer']!r}",
        ]
    )
