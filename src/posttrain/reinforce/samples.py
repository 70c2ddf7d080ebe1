"""Responses with their grades and rewards."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.reinforce.task import Item, as_plain_text
from posttrain.rewards import Attempt, Grade, Reward
from posttrain.rollout import Keeper, Rollout, Sampler, Sampling, error_tokens

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Sample:
    item: Item
    rollout: Rollout
    grade: Grade | None
    """None if the row has no gold answer."""
    decode: Callable[[Sequence[int]], str]
    reward: float | None = None
    advantage: float = 0.0
    tape_rows: list[int] | None = None

    @property
    def correct(self) -> bool:
        return self.grade.correct if self.grade else self.reward is not None and self.reward >= 1

    @property
    def cut_off(self) -> bool:
        return self.rollout.finish_reason == "length"

    @property
    def unanswered(self) -> bool:
        return self.grade is not None and self.grade.extracted is None

    @cached_property
    def error_spans(self) -> list[error_tokens.ErrorSpan]:
        return error_tokens.find(self.rollout.token_ids, self.rollout.logprobs)

    @cached_property
    def error_flags(self) -> error_tokens.Flags:
        return error_tokens.flags(self.error_spans, len(self.rollout.token_ids))

    def record(self) -> dict[str, Any]:
        return {
            "prompt": as_plain_text(self.item.prompt),
            "response": self.rollout.text,
            "reward": self.reward,
            "finish_reason": self.rollout.finish_reason,
            "answer": self.item.gold or None,
            "extracted": self.grade and self.grade.extracted,
            "correct": self.correct,
            "tokens": len(self.rollout.token_ids),
            "error_spans": [vars(span) for span in self.error_spans],
            "error_characters": [
                [self._offset(span.start), self._offset(span.end)] for span in self.error_spans
            ],
        }

    def logged(self) -> dict[str, Any]:
        return self.record() | {"advantage": self.advantage}

    def _offset(self, token: int) -> int:
        """Where a token starts in the text. A stop string may have cut it off, or a character may span it."""
        before = self.decode(self.rollout.token_ids[:token])
        whole = before if self.rollout.text.startswith(before) else before.rstrip("\N{REPLACEMENT CHARACTER}")
        return min(len(whole), len(self.rollout.text))


def draw(
    sampler: Sampler, items: Sequence[Item], sampling: Sampling, keeper: Keeper | None = None
) -> list[Sample]:
    """`sampling.n` graded samples of each item, in order."""
    with progress.task("Sampling", total=len(items) * sampling.n) as task:
        rollouts = sampler.sample([item.prompt_ids for item in items], sampling, keeper, task.advance)
    owners = [item for item in items for _ in range(sampling.n)]
    kept = keeper.rows[-len(rollouts) :] if keeper else [None] * len(rollouts)
    return [
        Sample(item, rollout, item.grade(rollout.text), sampler.tokens.decode, tape_rows=rows)
        for item, rollout, rows in zip(owners, rollouts, kept, strict=True)
    ]


@dataclass
class Judge:
    """Gives samples their rewards: from a user's function, or else 1 for a correct answer."""

    function: Reward | None
    last_step: int = 0
    _reported: set[str] = field(default_factory=set)

    def reward(self, samples: Sequence[Sample], steps_done: int) -> dict[str, float]:
        """Returns the figures that the function logged."""
        if self.function is None:
            for sample in samples:
                sample.reward = float(sample.correct)
            return {}
        attempts = [
            Attempt(
                s.item.prompt,
                s.rollout.text,
                s.rollout.token_ids,
                s.item.problem.answer,
                s.item.problem.columns,
            )
            for s in samples
        ]
        scores = self.function(attempts, steps_done, self.last_step)
        for sample, value in zip(samples, scores.values, strict=True):
            sample.reward = value
        if steps_done == 0 and len(scores.failures) == len(samples):
            raise UserError(
                f"--reward gave no number for any of {len(samples)} responses: {scores.failures[0]}"
            )
        for reason, _ in Counter(scores.failures).most_common(1):
            if reason not in self._reported:
                self._reported.add(reason)
                logger.warning(
                    "%d of %d responses got no reward, and are not trained on: %s",
                    len(scores.failures),
                    len(samples),
                    reason,
                )
        return scores.metrics
