"""`posttrain rl --dry-run`: one short step, to see whether a run is worth starting."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from textwrap import indent, shorten
from time import perf_counter
from typing import Any

from posttrain.core import progress
from posttrain.core.statistics import Interval, mean_interval, with_interval
from posttrain.core.text import counted
from posttrain.model import split_by_budget
from posttrain.reinforce import health
from posttrain.reinforce.job import Job
from posttrain.reinforce.samples import Sample
from posttrain.reinforce.trainer import Trainer
from posttrain.training.dry_run import TRIAL_ROWS, duration, measured_gb, memory_line, time_line
from posttrain.training.memory import GB


@dataclass(frozen=True)
class DryRunResult:
    prompts: int
    pass_rate: float
    interval: Interval
    """Both are of the problems that have a gold answer, and NaN (null in JSON) if none has."""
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
    measured_memory_gb: float = 0.0
    """The peak of the process, loading and the trial's update included."""
    step_share: float = 1.0
    """The problems of the trial's step, as a share of those in a step of the run."""

    def __str__(self) -> str:
        reward = "none" if self.reward is None else f"{self.reward:.3f}"
        lines = [f"Mean reward on {counted(self.prompts, 'problem')}: {reward}"]
        cut_off = f"Responses cut off: {self.cut_off:.0%}"
        if not math.isnan(self.pass_rate):
            lines.append(f"Pass rate, by the gold answers: {with_interval(self.pass_rate, self.interval)}")
            cut_off += f"; with no answer: {self.no_answer:.0%}"
        lines += [
            f"Groups with any signal: {self.groups_with_signal:.0%}",
            cut_off,
            time_line(self.expected_seconds, self.seconds_per_step),
            f"If every group comes to have signal: {duration(self.longest_seconds)}",
            memory_line(self.expected_memory_gb, self.measured_memory_gb, self.step_share),
        ]
        return "\n\n".join([*map(_shown, self.samples), "\n".join(lines), *self.warnings])


class _Trial(Trainer):
    def time_an_update(self, samples: list[Sample]) -> float:
        """Seconds a token, for one micro-batch of a step that had nothing to learn from."""
        rollouts = [sample.rollout for sample in samples]
        span = next(split_by_budget(rollouts, self.learner.micro_batch_tokens))
        rows, start = [sample.activation_rows or [] for sample in samples[span]], perf_counter()
        kept = (self._activation_cache, rows) if self._activation_cache and all(rows) else None
        self.learner.backward(rollouts[span], lambda _, logprobs: logprobs.sum(), kept)
        self.learner.step(lr=0)
        return (perf_counter() - start) / sum(len(rollout.token_ids) for rollout in rollouts[span])


def dry_run(job: Job) -> DryRunResult:
    settings = job.settings
    prompts = min(settings.prompts_per_step, TRIAL_ROWS)
    with progress.task("Trying one step"):
        trial = _Trial(replace(job, settings=settings.model_copy(update={"prompts_per_step": prompts})))
        metrics, samples = trial.step()
        trained = metrics["trained_tokens"]
        seconds_a_token = metrics["update_seconds"] / trained if trained else trial.time_an_update(samples)
    groups = [samples[at : at + settings.group_size] for at in range(0, len(samples), settings.group_size)]
    rates = [fmean(sample.correct for sample in group) for group in groups if group[0].grade]
    scale = settings.prompts_per_step / prompts
    seconds = scale * metrics["seconds"]
    longest = seconds + scale * (metrics["completion_tokens"] - trained) * seconds_a_token
    ranked = sorted(samples, key=lambda sample: sample.reward or 0)
    return DryRunResult(
        prompts=len(groups),
        pass_rate=fmean(rates) if rates else math.nan,
        interval=mean_interval(rates) if rates else (math.nan, math.nan),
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
        measured_memory_gb=measured_gb(),
        step_share=1 / scale,
    )


def _shown(sample: dict[str, Any]) -> str:
    ending = "cut off" if sample["finish_reason"] == "length" else "finished"
    answers = f"; its answer {sample['extracted']!r}, the gold {sample['answer']!r}"
    return "\n".join(
        [
            f"Prompt: {shorten(sample['prompt'], 300)}",
            indent(sample["response"].strip(), "  | ", lambda _: True),
            f"Reward {sample['reward']}; {ending}{answers if sample['answer'] else ''}",
        ]
    )
