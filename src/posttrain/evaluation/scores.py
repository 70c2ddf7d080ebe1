"""Reward and accuracy on held-out problems, with their intervals and how they are put into words."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from statistics import fmean
from typing import Any, Self

from posttrain.core.statistics import (
    CONFIDENCE,
    Interval,
    known_mean,
    mean_interval,
    pass_at_k,
    reward_change,
    reward_estimate,
    shown_reward,
    with_interval,
)
from posttrain.core.text import counted
from posttrain.evaluation.problems import PosedProblem
from posttrain.evaluation.samples import Sample, in_groups, tool_metrics
from posttrain.rewards import normalised


@dataclass(frozen=True)
class Score:
    """An accuracy, beside what always giving the commonest answer would score."""

    rows: int
    accuracy: float | None
    interval: Interval | None
    majority: float | None
    """The share that have the commonest gold answer. These three are of the rows with a gold answer."""

    @classmethod
    def of(cls, rows: Sequence[tuple[str, float]]) -> Self:
        if not rows:
            return cls(0, None, None, None)
        golds, rates = zip(*rows, strict=True)
        return cls(len(rows), fmean(rates), mean_interval(rates), max(Counter(golds).values()) / len(rows))

    @property
    def baseline(self) -> str:
        return "" if self.majority is None else f"; the majority answer gets {self.majority:.1%}"

    def __str__(self) -> str:
        if self.accuracy is None or self.interval is None:
            return "no gold answers"
        return f"{with_interval(self.accuracy, self.interval)} of {self.rows:,}{self.baseline}"


@dataclass(frozen=True)
class Benchmark(Score):
    data: str = ""
    yes_no: Score | None = None
    open: Score | None = None
    """These two only where it has both kinds of question."""
    reward: float | None = None
    reward_interval: Interval | None = None
    """These two only with the user's own reward."""

    @classmethod
    def measured(cls, data: str, problems: Sequence[PosedProblem], rates: Sequence[float | None]) -> Self:
        rows = [
            (normalised(each.gold), rate)
            for each, rate in zip(problems, rates, strict=True)
            if rate is not None
        ]
        kinds = [[row for row in rows if (row[0] in ("yes", "no")) == closed] for closed in (True, False)]
        yes_no, others = map(Score.of, kinds) if all(kinds) else (None, None)
        whole = Score.of(rows)
        return cls(len(rates), whole.accuracy, whole.interval, whole.majority, data, yes_no, others)

    @property
    def kinds(self) -> list[str]:
        named = {"yes/no": self.yes_no, "open": self.open}
        return [f"  {name}: {score}" for name, score in named.items() if score]

    def __str__(self) -> str:
        figures = super().__str__()
        if self.reward is not None:
            accuracy = "" if self.accuracy is None else f"; accuracy {figures}"
            figures = f"reward {shown_reward(self.reward, self.reward_interval)}{accuracy}"
        return "\n".join([f"{self.data}: {figures}", *self.kinds])


def mean_of(scores: Sequence[tuple[float, Interval]]) -> tuple[float, Interval]:
    """Each benchmark counts the same. Their errors are independent, so they add in squares."""
    if len(scores) == 1:
        return scores[0]
    mean = fmean(value for value, _ in scores)
    low, high = (math.hypot(*(ends[side] - value for value, ends in scores)) / len(scores) for side in (0, 1))
    return mean, (mean - low, mean + high)


@dataclass(frozen=True)
class Evaluation:
    accuracy: float | None
    """pass@1: the share of responses that are correct, in the rows with a gold answer. None if none has."""
    interval: Interval | None
    rows: int
    samples: int
    """For each row."""
    pass_at_k: dict[str, float]
    """For k = 1, 2, 4, ... and `samples`: the chance that any of k responses is correct."""
    pass_at_k_intervals: dict[str, Interval]
    reward: float | None
    """The mean over the rows of each row's mean."""
    cut_off: int
    no_answer: int
    correct: list[int | None]
    """How many responses to each row are correct; None for a row with no gold answer."""
    _: KW_ONLY  # The checkpoints of version 0.1.0 lack the rest.
    grader: str | None = None
    """The `--match` that accuracy is measured by."""
    reward_interval: Interval | None = None
    reward_failures: int = 0
    rewards: dict[str, float | None] = field(default_factory=dict)
    """The mean of each of the user's functions, without its weight; empty with no `--reward`."""
    row_rewards: list[float | None] = field(default_factory=list)
    turns: float | None = None
    """The mean for a response, or None without tools."""
    tool_calls: int = 0
    tool_failures: int = 0

    @classmethod
    def of(cls, samples: Sequence[Sample], per_row: int) -> Self:
        rows = in_groups(samples, per_row)
        correct = [sum(1 for s in row if s.correct) if row[0].grade else None for row in rows]
        graded = [count for count in correct if count is not None]
        ks = sorted({per_row, *(2**power for power in range(per_row.bit_length()))}) if graded else []
        chances = {str(k): [pass_at_k(per_row, count, k) for count in graded] for k in ks}
        row_rewards = [known_mean(sample.reward for sample in row) for row in rows]
        known, tools = [reward for reward in row_rewards if reward is not None], tool_metrics(samples)
        return cls(
            accuracy=sum(graded) / (len(graded) * per_row) if graded else None,
            interval=mean_interval(chances["1"]) if graded else None,
            rows=len(rows),
            samples=per_row,
            pass_at_k={k: fmean(rates) for k, rates in chances.items()},
            pass_at_k_intervals={k: mean_interval(rates) for k, rates in chances.items()},
            reward=known_mean(known),
            cut_off=sum(sample.cut_off for sample in samples),
            no_answer=sum(sample.unanswered for sample in samples),
            correct=correct,
            grader=grader_of(row[0].posed.match for row in rows if row[0].grade),
            reward_interval=reward_estimate(known).interval if known else None,
            reward_failures=sum(sample.reward is None for sample in samples),
            rewards=mean_rewards(samples),
            row_rewards=row_rewards,
            turns=tools.get("turns"),
            tool_calls=tools.get("tool_calls", 0),
            tool_failures=tools.get("tool_failures", 0),
        )

    @classmethod
    def mean_of(cls, parts: Sequence["Evaluation"]) -> Self:
        """Of several benchmarks: the mean of their scores, and the sum of their counts."""
        graded = [each for each in parts if each.grader]
        means = {
            k: mean_of([(each.pass_at_k[k], each.pass_at_k_intervals[k]) for each in graded])
            for k in (graded[0].pass_at_k if graded else ())
        }
        rewards = [(e.reward, e.reward_interval) for e in parts if e.reward is not None and e.reward_interval]
        return cls(
            accuracy=known_mean(each.accuracy for each in parts),
            interval=means["1"][1] if graded else None,
            rows=sum(each.rows for each in parts),
            samples=parts[0].samples,
            pass_at_k={k: mean for k, (mean, _) in means.items()},
            pass_at_k_intervals={k: interval for k, (_, interval) in means.items()},
            reward=known_mean(each.reward for each in parts),
            cut_off=sum(each.cut_off for each in parts),
            no_answer=sum(each.no_answer for each in parts),
            correct=[count for each in parts for count in each.correct],
            grader=grader_of(name for each in parts if each.grader for name in each.grader.split(" and ")),
            reward_interval=mean_of(rewards)[1] if len(rewards) == len(parts) else None,
            reward_failures=sum(each.reward_failures for each in parts),
            rewards={name: known_mean(each.rewards[name] for each in parts) for name in parts[0].rewards},
            row_rewards=[reward for each in parts for reward in each.row_rewards],
            turns=known_mean(each.turns for each in parts),
            tool_calls=sum(each.tool_calls for each in parts),
            tool_failures=sum(each.tool_failures for each in parts),
        )

    @property
    def rates(self) -> list[float | None]:
        return [None if count is None else count / self.samples for count in self.correct]

    @property
    def reward_lines(self) -> list[str]:
        if not self.rewards:
            return []
        rewarded = counted(self.rows - self.row_rewards.count(None), "problem")
        lines = [f"Reward on {rewarded}: {shown_reward(self.reward, self.reward_interval)}"]
        if len(self.rewards) > 1:
            lines += [f"  {name}: {shown_reward(mean)}" for name, mean in self.rewards.items()]
        return lines

    def accuracy_lines(self, benchmark: Benchmark | None = None) -> list[str]:
        """With the `benchmark`, its baseline and its kinds of question too."""
        if self.accuracy is None or self.interval is None:
            return []
        graded = counted(self.rows - self.correct.count(None), "problem")
        return [
            f"Accuracy on {graded}: {with_interval(self.accuracy, self.interval)}, graded by --match "
            f"{self.grader}{benchmark.baseline if benchmark else ''}",
            *(benchmark.kinds if benchmark else []),
            *(
                f"pass@{k}: {with_interval(chance, self.pass_at_k_intervals[k])}"
                for k, chance in self.pass_at_k.items()
                if k != "1"
            ),
        ]

    @property
    def counts(self) -> str:
        unanswered = f" and {self.no_answer:,} had no answer" if self.grader else ""
        failures = f" {self.reward_failures:,} got no reward." if self.reward_failures else ""
        words = (
            f"Of {self.rows * self.samples:,} responses, {self.cut_off:,} were cut off{unanswered}.{failures}"
        )
        if self.turns is None:
            return words
        calls = counted(self.tool_calls, "tool call")
        failed = f"{self.tool_failures:,} of {calls} failed"
        return f"{words} They took {self.turns:.1f} turns on average, and {failed}."

    def __str__(self) -> str:
        return "\n".join([*self.reward_lines, *self.accuracy_lines(), self.counts])


@dataclass(frozen=True)
class RewardChange:
    """Held-out reward before and after training, on the rows that had one both times."""

    rows: int
    before: float
    after: float
    change: float
    interval: Interval | None
    """Of the change, paired by problem. None with one row, or if only the mean was stored."""

    @classmethod
    def of(cls, before: Evaluation, after: Evaluation) -> Self | None:
        if before.reward is None or after.reward is None:
            return None
        if not before.row_rewards:
            return cls(after.rows, before.reward, after.reward, after.reward - before.reward, None)
        both = zip(before.row_rewards, after.row_rewards, strict=True)
        if not (pairs := [(old, new) for old, new in both if old is not None and new is not None]):
            return None
        olds, news = zip(*pairs, strict=True)
        change = reward_change(olds, news)
        return cls(len(pairs), fmean(olds), fmean(news), change.value, change.interval)

    def __str__(self) -> str:
        if not self.interval:
            return f"{self.change:+.3f}, with no interval"
        low, high = self.interval
        return f"{self.change:+.3f} ({CONFIDENCE:.0%} paired interval {low:+.3f} to {high:+.3f})"


def mean_rewards(samples: Sequence[Sample]) -> dict[str, float | None]:
    """Each function's mean, over the samples that it scored."""
    return {name: known_mean(sample.rewards[name] for sample in samples) for name in samples[0].rewards}


def grader_of(matches: Iterable[str]) -> str | None:
    return " and ".join(sorted(set(matches))) or None


def held_out_metrics(result: Evaluation, first: Evaluation | None) -> dict[str, Any]:
    """Returns an evaluation's part of a line of metrics.jsonl. `first` is the one before training."""
    metrics: dict[str, Any] = {
        "eval_accuracy": result.accuracy,
        "eval_interval": result.interval,
        "eval_grader": result.grader,
        "eval_reward": result.reward,
    }
    if result.turns is not None:
        metrics |= {
            f"eval_{name}": getattr(result, name) for name in ("turns", "tool_calls", "tool_failures")
        }
    if result.rewards:
        metrics["eval_reward_interval"] = result.reward_interval
        metrics |= {f"eval_rewards/{name}": mean for name, mean in result.rewards.items()}
        if first and (change := RewardChange.of(first, result)):
            metrics["eval_reward_change"] = asdict(change)
    return metrics


def describe_held_out(step: int, metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yields the lines that are logged after an evaluation."""
    if "eval_loss" in metrics:
        yield f"Held-out loss at step {step}: {metrics['eval_loss']:.4f}"
    accuracy = None
    if metrics.get("eval_accuracy") is not None:
        grader = f", graded by --match {metrics['eval_grader']}" if "eval_grader" in metrics else ""
        accuracy = f"{metrics['eval_accuracy']:.1%}{grader}"
    if "eval_reward_interval" in metrics:
        parts = [shown_reward(metrics["eval_reward"], metrics["eval_reward_interval"])]
        if change := metrics.get("eval_reward_change"):
            parts.append(f"change {RewardChange(**change)}")
        if accuracy:
            parts.append(f"accuracy {accuracy}")
        yield f"Held-out reward at step {step}: {'; '.join(parts)}"
    elif accuracy:
        yield f"Held-out accuracy at step {step}: {accuracy}"
