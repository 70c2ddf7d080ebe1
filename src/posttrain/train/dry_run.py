"""`--dry-run`: takes one short step, to see whether a run is worth starting and what it would cost."""

import math
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean
from textwrap import indent, shorten
from time import perf_counter
from typing import TYPE_CHECKING, Any

from posttrain.core import progress
from posttrain.core.statistics import Interval, mean_interval, shown_reward, with_interval
from posttrain.core.text import counted
from posttrain.distributed import current_group
from posttrain.evaluation.samples import Sample, draw_samples, in_groups
from posttrain.train import rl_metrics

if TYPE_CHECKING:
    from posttrain.train.offline import OfflineTrainer
    from posttrain.train.rl import RLTrainer

TRIAL_ROWS = 8
"""The most rows in a trial's step."""

_YEAR = 365.25 * 24 * 3600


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
            _time_line(self.expected_seconds, self.seconds_per_step),
            f"If every group comes to have signal: {_duration(self.longest_seconds)}",
            _memory_line(self.expected_memory_gb, self.measured_memory_gb, self.step_share),
        ]
        return "\n\n".join([*map(_shown, self.samples), "\n".join(lines), *self.warnings])


def try_rl(trainer: "RLTrainer") -> DryRunResult:
    settings = trainer.settings
    prompts = min(settings.prompts_per_step, TRIAL_ROWS)
    trainer.settings = settings.model_copy(update={"prompts_per_step": prompts})
    with progress.task("Trying one step"):
        trainer.load()
        metrics, samples = trainer.step()
        trained = metrics["trained_tokens"]
        seconds_a_token = (
            metrics["update_seconds"] / trained if trained else _time_an_update(trainer, samples)
        )
    groups = in_groups(samples, settings.group_size)
    rates = [fmean(bool(sample.correct) for sample in group) for group in groups if group[0].grade]
    scale = settings.prompts_per_step / prompts
    seconds = scale * metrics["seconds"]
    longest = seconds + scale * (metrics["completion_tokens"] - trained) * seconds_a_token
    ranked = sorted(samples, key=lambda sample: sample.reward or 0)
    return DryRunResult(
        prompts=len(groups),
        pass_rate=fmean(rates) if rates else math.nan,
        interval=mean_interval(rates) if rates else (math.nan, math.nan),
        reward=metrics["reward"],
        groups_with_signal=1 if settings.teacher else 1 - metrics["equal_groups"],
        cut_off=metrics["cut_off"],
        no_answer=metrics["no_answer"],
        mismatch_max=metrics["mismatch_max"],
        seconds_per_step=seconds,
        expected_seconds=seconds * settings.steps,
        longest_seconds=longest * settings.steps,
        expected_memory_gb=trainer.plan.peak_bytes / 1e9,
        warnings=list(rl_metrics.warnings([metrics], window=1).values()),
        samples=[
            sample.record() for sample in dict.fromkeys([ranked[-1], ranked[len(ranked) // 2], ranked[0]])
        ],
        measured_memory_gb=_measured_gb(),
        step_share=1 / scale,
    )


def _time_an_update(trainer: "RLTrainer", samples: list[Sample]) -> float:
    """Returns the seconds a token of one micro-batch, for a step that had nothing to learn from."""
    from posttrain.model import split_by_budget

    policy, posed = trainer.policy, samples[0].posed
    with policy.keeping_activations(trainer.plan.kept_rows if trainer.loss.aligned else 0):
        drawn = draw_samples(
            policy, [posed], trainer.task.sampling(trainer.settings.group_size), trainer.task.agent
        )
        rollouts = [each.rollout for each in drawn]
        rollouts, start = rollouts[next(split_by_budget(rollouts, policy.micro_batch_tokens))], perf_counter()
        policy.backward(rollouts, lambda _, logprobs: logprobs.sum())
        trainer.optimizer.step(lr=0)
    return (perf_counter() - start) / sum(each.trained_tokens for each in rollouts)


def _shown(sample: dict[str, Any]) -> str:
    ending = "cut off" if sample["finish_reason"] == "length" else "finished"
    answers = f"; its answer {sample['extracted']!r}, the gold {sample['answer']!r}"
    return "\n".join(
        [
            f"Prompt: {shorten(sample['prompt'], 300)}",
            indent(sample["response"].strip(), "  | ", lambda _: True),
            f"Reward {shown_reward(sample['reward'])}; {ending}{answers if sample['answer'] else ''}",
        ]
    )


@dataclass(frozen=True)
class SFTDryRunResult:
    rows: int
    steps: int
    step_share: float
    """The rows of the trial's step, as a share of those in a step of the run."""
    tokens: int
    trained_tokens: int
    loss: float
    """These three are of the trial's step."""
    seconds_per_step: float
    expected_seconds: float
    """If every step is like the trial's. Evaluations are not counted."""
    expected_memory_gb: float
    measured_memory_gb: float
    """The peak of the process, loading and the trial's update included."""

    def __str__(self) -> str:
        return "\n".join(
            [
                f"The run takes {counted(self.steps, 'step')} over {counted(self.rows, 'row')}.",
                f"The trial's step trained {self.trained_tokens:,} of its {self.tokens:,} tokens, "
                f"at a loss of {self.loss:.4f}.",
                _time_line(self.expected_seconds, self.seconds_per_step),
                _memory_line(self.expected_memory_gb, self.measured_memory_gb, self.step_share),
            ]
        )


def try_offline(trainer: "OfflineTrainer[Any]") -> SFTDryRunResult:
    rows, steps = len(trainer.train), trainer.steps
    batch = min(trainer.settings.batch_size, rows)
    tried = min(batch, TRIAL_ROWS)
    trainer.settings = trainer.settings.model_copy(update={"batch_size": tried})
    with progress.task("Trying one step"):
        trainer.load()
        trainer.steps = 1
        trainer.before_training({}, 0)
        metrics, _ = trainer.step()
    seconds = metrics["seconds"] * batch / tried
    return SFTDryRunResult(
        rows=rows,
        steps=steps,
        step_share=tried / batch,
        tokens=metrics["tokens"],
        trained_tokens=metrics["trained_tokens"],
        loss=metrics["loss"],
        seconds_per_step=seconds,
        expected_seconds=seconds * steps,
        expected_memory_gb=trainer.plan.peak_bytes / 1e9,
        measured_memory_gb=_measured_gb(),
    )


def _measured_gb() -> float:
    """The peak so far of the process that has taken most. Every process must call it."""
    from posttrain.kernels import backend, memory

    return max(current_group().gather(memory.peak_bytes(backend().device))) / 1e9


def _duration(seconds: float) -> str:
    return f"{seconds / _YEAR:,.0f} years" if seconds > 2 * _YEAR else str(timedelta(seconds=round(seconds)))


def _time_line(expected_seconds: float, seconds_per_step: float) -> str:
    return f"Expected time: {_duration(expected_seconds)}, at {seconds_per_step:.1f} s a step"


def _memory_line(expected: float, measured: float, step_share: float) -> str:
    """In GB. `step_share` is the size of the trial's step, as a share of the run's."""
    line = f"Expected memory: at most about {expected:.1f} GB; measured peak: {measured:.1f} GB"
    if step_share < 1:
        line += f", in a smaller step than the run's ({TRIAL_ROWS} rows of {TRIAL_ROWS / step_share:,.0f})"
    return line
