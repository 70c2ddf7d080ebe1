"""Responses with their grades and rewards."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.evaluation import error_tokens
from posttrain.reinforce.task import Item, as_plain_text
from posttrain.rewards import Attempt, Grade, Reward, Scores
from posttrain.sampler import ActivationAllocator, Rollout, Sampler, SamplingParams

logger = logging.getLogger(__name__)

HELD_OUT_BATCH = 256
"""The most held-out responses in one call of a reward, so that a time limit can suit every call."""


@dataclass(eq=False)
class Sample:
    item: Item
    rollout: Rollout
    grade: Grade | None
    """None if the row has no gold answer."""
    decode: Callable[[Sequence[int]], str]
    reward: float | None = None
    advantage: float = 0.0
    activation_rows: list[int] | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    """What each of the user's functions gave, before its weight."""

    @property
    def correct(self) -> bool | None:
        """None if the row has no gold answer. A reward says nothing of correctness."""
        return self.grade.correct if self.grade else None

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
            **({"rewards": self.rewards} if self.rewards else {}),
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
    sampler: Sampler,
    items: Sequence[Item],
    sampling: SamplingParams,
    allocator: ActivationAllocator | None = None,
) -> list[Sample]:
    """`sampling.n` graded samples of each item, in order."""
    with progress.task("Sampling", total=len(items) * sampling.n) as task:
        sequences = sampler.generate([item.prompt_ids for item in items], sampling, allocator, task.advance)
    owners = [item for item in items for _ in range(sampling.n)]
    return [
        Sample(
            item,
            rollout,
            item.grade(rollout.text),
            sampler.tokenizer.decode,
            activation_rows=each.activation_rows,
        )
        for item, each, rollout in zip(owners, sequences, map(sampler.rollout, sequences), strict=True)
    ]


@dataclass
class Judge:
    """Gives samples their rewards: from the user's functions, or else 1 for a correct answer."""

    function: Reward | None
    last_step: int = 0
    columns: Sequence[str] = ()
    """Of the data. A row that lacks one holds None there, as it would in a `datasets.Dataset`."""
    last_failure: str = ""
    _reported: set[str] = field(default_factory=set)

    def reward(self, samples: Sequence[Sample], steps_done: int, **state: Any) -> dict[str, float]:
        """Returns the figures that the functions logged. `state` holds fields of TRL's `trainer_state`."""
        scores = self._score(samples, steps_done, state)
        self._report(scores.failures, len(samples), steps_done)
        return scores.metrics

    def reward_held_out(self, samples: Sequence[Sample], per_row: int, steps_done: int, **state: Any) -> None:
        size, failures = max(1, HELD_OUT_BATCH // per_row) * per_row, []
        for at in range(0, len(samples), size):
            failures += self._score(samples[at : at + size], steps_done, state).failures
        self._report(failures, len(samples), steps_done)

    def _score(self, samples: Sequence[Sample], steps_done: int, state: dict[str, Any]) -> Scores:
        if self.function is None:
            for sample in samples:
                sample.reward = 1.0 if sample.correct else 0.0
            return Scores([sample.reward for sample in samples])
        attempts = [
            Attempt(
                s.item.prompt,
                s.rollout.text,
                s.rollout.token_ids,
                s.item.problem.answer,
                {**dict.fromkeys(self.columns), **s.item.problem.columns},
            )
            for s in samples
        ]
        scores = self.function(attempts, steps_done, self.last_step, **state)
        for at, sample in enumerate(samples):
            sample.reward = scores.values[at]
            sample.rewards = {name: values[at] for name, values in scores.parts.items()}
        return scores

    def _report(self, failures: Sequence[str], responses: int, steps_done: int) -> None:
        if not failures:
            return
        [(self.last_failure, _)] = Counter(failures).most_common(1)
        if steps_done == 0 and len(failures) == responses:
            raise UserError(f"--reward gave no number for any of {responses} responses: {self.last_failure}")
        if self.last_failure not in self._reported:
            self._reported.add(self.last_failure)
            logger.warning(
                "%d of %d responses got no reward, and are left out: %s",
                len(failures),
                responses,
                self.last_failure,
            )
