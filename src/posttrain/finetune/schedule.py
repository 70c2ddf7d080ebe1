"""Each step's examples and learning rate, as functions of its number."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from posttrain.data import Tokenized
from posttrain.model import Transcript
from posttrain.train.settings import SFTSettings
from posttrain.training.order import epoch_order

_FLOOR = 0.1


@dataclass(frozen=True)
class Schedule:
    rows: Tokenized[list[Transcript]]
    settings: SFTSettings

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.settings.batch_size)

    @property
    def steps(self) -> int:
        return self.settings.steps or max(1, round((self.settings.epochs or 1) * self.steps_per_epoch))

    def row_numbers(self, step: int) -> Sequence[int]:
        """Steps count from 1. An epoch's last batch may be short."""
        (epoch, number), size = divmod(step - 1, self.steps_per_epoch), self.settings.batch_size
        order = epoch_order(len(self.rows), self.settings.seed, epoch, self.settings.shuffle)
        return order[number * size : (number + 1) * size]

    def batch(self, step: int) -> list[Transcript]:
        """If every row of it proves unusable, one that was checked at the start stands in."""
        batch = [each for number in self.row_numbers(step) for each in self.rows[number] or ()]
        return batch or self.rows.checked[step % len(self.rows.checked)]

    def lr(self, step: int) -> float:
        peak, warmup = self.settings.lr or 0, max(1, self.settings.warmup_steps or 0)
        if step <= warmup or self.settings.schedule == "constant":
            return peak * min(1, step / warmup)
        done = (step - warmup) / (self.steps - warmup)
        left = (1 + math.cos(math.pi * done)) / 2 if self.settings.schedule == "cosine" else 1 - done
        return peak * (_FLOOR + (1 - _FLOOR) * left)

    def log_spaced_steps(self, count: int) -> set[int]:
        """Those nearest to `count` token counts, from the first step's to the last's."""
        sizes = (sum(map(len, self.batch(step))) for step in range(1, self.steps + 1))
        seen = np.log(list(itertools.accumulate(sizes)))
        return {1 + int(np.abs(seen - mark).argmin()) for mark in np.linspace(seen[0], seen[-1], count)}
