"""The results that training commands return, and print as their closing summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import TypeAdapter

from posttrain.core.statistics import CONFIDENCE, Interval, paired_interval, shown_reward
from posttrain.core.text import counted
from posttrain.evaluation.scores import Benchmark, RewardChange, grader_of
from posttrain.train.rl_metrics import WINDOW

if TYPE_CHECKING:
    from posttrain.scaling.outlook import Outlook
    from posttrain.train.logger import RunLogger
    from posttrain.train.rl import RLTrainer

_SPIKE = 1.5


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What every trainer's result says of stopping early, of the best evaluation, and of training longer."""

    stopped_by: Literal["patience", "on_step"] | None = None
    """Why the run ended before its last step."""
    best_step: int | None = None
    """With --keep-best or --patience, the step whose evaluation was best."""
    best_figure: str | None = None
    """The field of metrics.jsonl by which it was judged."""
    best_value: float | None = None
    best_model: str | None = None
    """With --keep-best, the folder that holds the model of that step."""
    forecast: "Outlook | None" = None
    """What twice as many steps would bring, if the run was evaluated often enough to say."""

    @property
    def _forecast_lines(self) -> list[str]:
        return [str(self.forecast)] if self.forecast else []

    def _ending_lines(self, steps: int) -> list[str]:
        lines = []
        figure = "held-out " + (self.best_figure or "figure").removeprefix("eval_").replace("_", " ")
        if self.stopped_by == "patience":
            lines.append(
                f"Stopped early at step {steps:,}, as the {figure} did not improve within --patience. "
                "Raise it to train on."
            )
        elif self.stopped_by == "on_step":
            lines.append(f"Stopped early at step {steps:,}, as on_step returned True.")
        if self.best_step is not None:
            value = format(self.best_value, ".1%" if self.best_figure == "eval_accuracy" else ".4f")
            kept = f" That model is in {self.best_model}" if self.best_model else ""
            lines.append(f"The best {figure} was {value}, at step {self.best_step:,}.{kept}")
        return lines


def _reward_lines(
    reward: RewardChange | None, rewards: Mapping[str, tuple[float | None, float | None]]
) -> list[str]:
    lines = []
    if reward:
        lines += [
            f"Held-out reward: {reward.before:.3f} before, {reward.after:.3f} after, on "
            f"{counted(reward.rows, 'problem')}.",
            f"Change: {reward}.",
        ]
    elif rewards:
        lines.append("Held-out reward: no problem had one both before and after.")
    if len(rewards) > 1:
        lines += [
            f"  {name}: {shown_reward(before)} before, {shown_reward(after)} after"
            for name, (before, after) in rewards.items()
        ]
    return lines


@dataclass(frozen=True)
class HeldOut:
    rows: int
    before: float | None
    after: float | None
    change: float | None
    interval: Interval | None
    """Of the change, paired by problem. These four are accuracies, and None without gold answers."""
    cut_off: int
    no_answer: int
    """After training."""
    reward: RewardChange | None = None
    """Of the user's own reward."""
    rewards: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    """Each function's mean before and after, without its weight."""
    grader: str | None = None
    """The `--match` that accuracy is measured by."""
    graded_rows: int = 0

    def __str__(self) -> str:
        lines = _reward_lines(self.reward, self.rewards)
        unanswered = ""
        if self.change is not None and self.interval:
            low, high = self.interval
            lines += [
                f"Held-out accuracy: {self.before:.1%} before, {self.after:.1%} after, on "
                f"{counted(self.graded_rows, 'problem')}, graded by --match {self.grader}.",
                f"Change: {100 * self.change:+.1f} points ({CONFIDENCE:.0%} paired interval "
                f"{100 * low:+.1f} to {100 * high:+.1f}).",
            ]
            unanswered = f" and {self.no_answer:,} had no answer"
        lines.append(f"After training, {self.cut_off:,} held-out responses were cut off{unanswered}.")
        return "\n".join(lines)


@dataclass(frozen=True)
class RLResult(Ending):
    out: str
    model: str
    steps: int
    backend: str
    updates: int
    seconds: float
    """In steps; loading, evaluating and saving are not counted."""
    first_reward: float | None
    last_reward: float | None
    """Means over the first and the last few steps."""
    mismatch_max: float
    mismatch_tokens: int
    responses: int
    cut_off: int
    no_answer: int
    reward_failures: int
    held_out: HeldOut | None
    graded: bool = True
    """Whether any training response had a gold answer to be graded by."""
    quant: str = "none"
    lora: bool = False
    rested: bool = False
    """Whether --rest-epochs set any problem aside, so that training reward is not of all the data."""

    @classmethod
    def of(cls, run: "RunLogger", trainer: "RLTrainer") -> Self:
        lines = [line for line in run.metrics() if line["step"]]
        rewards = [line["reward"] for line in lines if line["reward"] is not None]
        first, last = _ends(rewards)
        return cls(
            out=str(run.path),
            model=str(run.model_path),
            steps=trainer.steps_done,
            backend=trainer.policy.backend,
            updates=sum(line["updates"] for line in lines),
            mismatch_tokens=sum(line["mismatch_tokens"] for line in lines),
            seconds=sum(line["seconds"] for line in lines),
            first_reward=first,
            last_reward=last,
            mismatch_max=max((line["mismatch_max"] for line in lines), default=0.0),
            responses=sum(line["samples"] for line in lines),
            cut_off=_count(lines, "cut_off"),
            no_answer=_count(lines, "no_answer"),
            reward_failures=sum(line["reward_failures"] for line in lines),
            held_out=_held_out(trainer),
            graded=any(line["accuracy"] is not None for line in lines),
            quant=trainer.settings.quant,
            lora=bool(trainer.settings.lora_rank),
            rested=any(line.get("resting") for line in lines),
        )

    def __str__(self) -> str:
        lines = [str(self.held_out)] if self.held_out else []
        if self.first_reward is not None and self.last_reward is not None:
            lines.append(
                f"Training reward: {self.first_reward:.3f} at the start, {self.last_reward:.3f} at the end."
                + (" It leaves out the problems that were resting." if self.rested else "")
            )
        failures = f" {self.reward_failures:,} got no reward." if self.reward_failures else ""
        unanswered = f" and {self.no_answer:,} had no answer" if self.graded else ""
        lines += [
            f"Of {self.responses:,} training responses, {self.cut_off:,} were cut off{unanswered}.{failures}",
            f"Steps: {self.steps:,} in {timedelta(seconds=round(self.seconds))}. Largest mismatch "
            f"between sampler and learner: {self.mismatch_max:.2g}, over {self.mismatch_tokens:,} "
            "recomputed tokens.",
            *self._ending_lines(self.steps),
            f"The model is in {self.model}",
        ]
        if not self.updates and (self.lora or self.quant == "none"):
            lines.append("No step had anything to learn from, so its weights are unchanged.")
        elif not self.updates:  # `spread_masters` has moved them, within what quantizes alike.
            lines.append(
                f"No step had anything to learn from, so at {self.quant} its weights are unchanged. They are "
                "saved in fp32, where any that came in 16 bits may have moved within their rounding error."
            )
        elif not self.held_out:
            lines.append("To see held-out results before and after, run with --eval-data or --eval-split.")
        return "\n".join(lines + self._forecast_lines)


def _count(lines: list[dict[str, Any]], share: str) -> int:
    return sum(round(line[share] * line["samples"]) for line in lines)


def _held_out(trainer: "RLTrainer") -> HeldOut | None:
    if not trainer.held_out:
        return None
    before, after = (trainer.evaluations[step] for step in (0, trainer.steps_done))
    # The rows are asked, as version 0.1.0 stored a reward of 1 or more as correct where there was no answer.
    graded = {at: each.match for at, each in enumerate(trainer.held_out.problems) if each.gold}
    old, new = ([each.correct[at] or 0 for at in graded] for each in (before, after))
    return HeldOut(
        rows=after.rows,
        before=fmean(old) if graded else None,
        after=fmean(new) if graded else None,
        change=fmean(new) - fmean(old) if graded else None,
        interval=paired_interval(old, new) if graded else None,
        cut_off=after.cut_off,
        no_answer=after.no_answer,
        reward=RewardChange.of(before, after) if trainer.reward else None,
        rewards={name: (before.rewards.get(name), mean) for name, mean in after.rewards.items()},
        grader=grader_of(graded.values()),
        graded_rows=len(graded),
    )


@dataclass(frozen=True)
class SFTResult(Ending):
    out: str
    model: str
    steps: int
    rows: int
    rejected: int
    tokens_seen: int
    seconds: float
    """In steps; loading, evaluating and saving are not counted."""
    first_loss: float | None
    last_loss: float | None
    """Means over the first and the last few steps."""
    grad_norm_median: float | None
    grad_norm_max: float | None
    loss_spikes: int
    """Steps whose loss is over one and a half times the median of the five before."""
    skipped_updates: int
    eval_loss_before: float | None
    eval_loss: float | None
    benchmarks_before: list[Benchmark]
    benchmarks: list[Benchmark]
    reward: RewardChange | None = None
    """Of the user's own reward, on the problems of all the benchmarks."""
    rewards: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    """Each function's mean before and after, without its weight."""

    @classmethod
    def of(
        cls, run: "RunLogger", rows: int, rejected: int, evaluation: Mapping[str, Any] | None = None
    ) -> Self:
        """`evaluation` is that of the last step, if the log has none."""
        logged = run.metrics()
        lines = [line for line in logged if line["step"]]
        losses, norms = (
            [line[name] for line in lines if line[name] is not None] for name in ("loss", "grad_norm")
        )
        first, last = _ends(losses)
        start = {} if logged[0]["step"] else logged[0]
        end = {**logged[-1], **(evaluation or {})}
        change = end.get("eval_reward_change")
        before, after = (
            TypeAdapter(list[Benchmark]).validate_python(line.get("eval_benchmarks", []))
            for line in (start, end)
        )
        return cls(
            out=str(run.path),
            model=str(run.model_path),
            steps=lines[-1]["step"],
            rows=rows,
            rejected=rejected,
            tokens_seen=lines[-1]["tokens_seen"],
            seconds=sum(line["seconds"] for line in lines),
            first_loss=first,
            last_loss=last,
            grad_norm_median=median(norms) if norms else None,
            grad_norm_max=max(norms, default=None),
            loss_spikes=loss_spikes(losses),
            skipped_updates=sum(line["skipped_updates"] for line in lines),
            eval_loss_before=start.get("eval_loss"),
            eval_loss=end.get("eval_loss"),
            benchmarks_before=before,
            benchmarks=after,
            reward=TypeAdapter(RewardChange).validate_python(change) if change else None,
            rewards={
                name.removeprefix("eval_rewards/"): (start.get(name), mean)
                for name, mean in end.items()
                if name.startswith("eval_rewards/")
            },
        )

    def __str__(self) -> str:
        lines = []
        if self.eval_loss is not None:
            before = "" if self.eval_loss_before is None else f"{self.eval_loss_before:.4f} before, "
            lines.append(f"Held-out loss: {before}{self.eval_loss:.4f} after.")
        lines += [f"Before, {each}" for each in self.benchmarks_before]
        lines += [f"After, {each}" for each in self.benchmarks]
        if self.benchmarks_before:
            lines += _reward_lines(self.reward, self.rewards)
        if self.first_loss is not None and self.last_loss is not None:
            lines.append(
                f"Training loss: {self.first_loss:.4f} at the start, {self.last_loss:.4f} at the end."
            )
        lines.append(
            f"Steps: {self.steps:,} in {timedelta(seconds=round(self.seconds))}, over "
            f"{self.tokens_seen:,} tokens from {counted(self.rows, 'row')}."
        )
        if self.rejected:
            lines.append(f"Rows left out: {self.rejected:,}. {self.out}/rejected.jsonl says why.")
        if self.skipped_updates:
            lines.append(f"Skipped {counted(self.skipped_updates, 'step')}, as the gradient was not finite.")
        lines += [*self._ending_lines(self.steps), f"The model is in {self.model}"]
        return "\n".join(lines + self._forecast_lines)


def loss_spikes(losses: Sequence[float]) -> int:
    return sum(losses[at] > _SPIKE * median(losses[at - WINDOW : at]) for at in range(WINDOW, len(losses)))


def _ends(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns the means of the first and of the last few values."""
    few = min(WINDOW, max(1, len(values) // 2))
    return (fmean(values[:few]), fmean(values[-few:])) if values else (None, None)
