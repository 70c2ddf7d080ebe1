"""The order of the problems, as a function of how many have been drawn, so a resumed run needs no more."""

import itertools
from collections.abc import Sequence

import numpy as np

from posttrain.reinforce.task import Item
from posttrain.training.order import epoch_order


class Order:
    def __init__(self, items: Sequence[Item], seed: int, shuffle: bool) -> None:
        self._items, self._seed, self._shuffle = items, seed, shuffle
        firsts = {tuple(items[row].prompt_ids): at for at, row in reversed(list(enumerate(self._epoch(0))))}
        self._first_draws = np.sort(list(firsts.values()))

    def take(self, drawn: int, count: int) -> list[Item]:
        epoch, offset = divmod(drawn, len(self._items))
        rows = itertools.chain.from_iterable(map(self._epoch, itertools.count(epoch)))
        return [self._items[row] for row in itertools.islice(rows, offset, offset + count)]

    def unique(self, drawn: int) -> int:
        """The distinct prompts among the first `drawn`."""
        return int(np.searchsorted(self._first_draws, drawn))

    def _epoch(self, number: int) -> Sequence[int]:
        return epoch_order(len(self._items), self._seed, number, self._shuffle)
