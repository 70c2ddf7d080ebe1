"""The order of the problems, as a function of how many have been drawn, so a resumed run needs no more."""

import itertools
from collections.abc import Iterator

from posttrain.data import Tokenized
from posttrain.reinforce.task import Item
from posttrain.training.order import epoch_order


class Order:
    """Passes over the problems without end. A row that proves unusable when it is drawn is passed over."""

    def __init__(self, rows: Tokenized[Item], seed: int, shuffle: bool) -> None:
        self._rows, self._seed, self._shuffle = rows, seed, shuffle
        self._stream, self._drawn, self._seen = self._epochs(), 0, set[int]()

    def take(self, drawn: int, count: int) -> list[Item]:
        """The `count` problems after the first `drawn`, which may not be fewer than were last taken."""
        assert drawn >= self._drawn
        return list(itertools.islice(self._stream, drawn - self._drawn, drawn - self._drawn + count))

    def unique(self, drawn: int) -> int:
        """The distinct prompts among the first `drawn`."""
        self.take(drawn, 0)
        return len(self._seen)

    def _epochs(self) -> Iterator[Item]:
        for epoch in itertools.count():
            for index in epoch_order(len(self._rows), self._seed, epoch, self._shuffle):
                if item := self._rows[index]:
                    self._drawn += 1
                    self._seen.add(hash(tuple(item.prompt_ids)))
                    yield item
