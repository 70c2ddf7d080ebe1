"""The order in which `rl` draws its problems, and which of them it lets rest.

A problem that the model always gets right, or never, costs a whole group of samples and teaches nothing. One
epoch says much about the next, so such a problem can sit some out (as in GRESO, Zheng et al., 2025). It
always comes back, since the model changes.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from posttrain.data import Tokenized
from posttrain.data.dataset import epoch_order
from posttrain.evaluation.problems import PosedProblem


class _Place(NamedTuple):
    epoch: int
    row: int
    problem: PosedProblem


class _Rest(NamedTuple):
    epochs: int
    last_epoch: int


class ProblemOrder:
    """Passes over the problems without end. A row that proves unusable when it is drawn is passed over."""

    def __init__(self, rows: Tokenized[PosedProblem], seed: int, shuffle: bool, longest_rest: int) -> None:
        self._rows, self._longest_rest = rows, longest_rest
        self._places = enumerate(self._epochs(seed, shuffle), 1)
        self._taken: list[tuple[int, _Place]] = []
        self._passed = self._epoch = 0
        """The places that finished steps have drawn or passed over, and the epoch of the last."""
        self._rests: dict[int, _Rest] = {}
        self._seen = set[int]()

    def take(self, count: int) -> list[PosedProblem]:
        """Returns the next problems. They leave no trace in `state` until they are settled."""
        awake = (each for each in self._places if not self._is_resting(each[1].row, each[1].epoch))
        self._taken += (drawn := list(itertools.islice(awake, count)))
        return [place.problem for _, place in drawn]

    def settle(self, had_signal: Sequence[bool]) -> None:
        """Ends a step, given whether each problem that it took had rewards that differed."""
        for (passed, place), taught in zip(self._taken, had_signal, strict=True):
            self._pass(passed, place)
            earlier = self._rests.pop(place.row, None)
            if self._longest_rest and not taught:
                epochs = min(2 * earlier.epochs if earlier else 1, self._longest_rest)
                self._rests[place.row] = _Rest(epochs, place.epoch + epochs)
        self._taken = []

    @property
    def unique(self) -> int:
        """The distinct prompts that have been drawn."""
        return len(self._seen)

    @property
    def resting(self) -> float:
        """The share of the problems that will sit out the next epoch, as far as is known."""
        return sum(self._is_resting(row, self._epoch + 1) for row in self._rests) / len(self._rows)

    def state(self) -> dict[str, Any]:
        return {"passed": self._passed, "rests": [[row, *rest] for row, rest in self._rests.items()]}

    def restore(self, state: dict[str, Any] | None, drawn: int) -> None:
        """A run of version 0.1.0 has no `state`, and passed over nothing but what it had `drawn`."""
        state = state or {"passed": drawn, "rests": []}
        for passed, place in itertools.islice(self._places, state["passed"]):
            self._pass(passed, place)  # None rests before it has been drawn, so each of these has been.
        self._rests = {row: _Rest(*rest) for row, *rest in state["rests"]}

    def _pass(self, passed: int, place: _Place) -> None:
        self._passed, self._epoch = passed, place.epoch
        self._seen.add(hash(tuple(place.problem.prompt_ids)))

    def _is_resting(self, row: int, epoch: int) -> bool:
        return row in self._rests and epoch <= self._rests[row].last_epoch

    def _epochs(self, seed: int, shuffle: bool) -> Iterator[_Place]:
        for epoch in itertools.count():
            for row in epoch_order(len(self._rows), seed, epoch, shuffle):
                if problem := self._rows[row]:
                    yield _Place(epoch, int(row), problem)
