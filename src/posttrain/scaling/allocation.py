"""How a budget is spent: on training one of several given models, or split to make the best one."""

import itertools
from dataclasses import dataclass

import numpy as np

from posttrain.scaling.curves import Curves
from posttrain.scaling.points import Array

Allocation = dict[str, Array]
"""The law's inputs, with a row for each curve and a column for each option."""

FLOPS_PER_PARAMETER_TOKEN = 6
_GRID, _ZOOMS = 7, 12


@dataclass(frozen=True)
class GivenModels:
    """Pre-training is paid for, so the whole budget goes to the run."""

    progress: str
    setups: dict[str, Array]
    unit_costs: Array
    """FLOPs for one unit of progress, for each model."""

    def __call__(self, budget: Array) -> Allocation:
        return self.setups | {self.progress: budget / self.unit_costs}


@dataclass(frozen=True)
class FreeSplit:
    """The size and the tokens that do best under 6 · params · tokens = budget, for each curve."""

    curves: Curves
    supply: Allocation
    """`unique_tokens`, if they are limited."""

    def __call__(self, budget: Array) -> Allocation:
        """Searches a grid that narrows about its best point. Its axes are logs: of the size, and where there
        is pre-training, of its ratio to fine-tuning."""
        law, sizes = self.curves.law, self.curves.points.sizes
        ranges = np.log([(sizes[0] / 1e3, sizes[-1] * 1e5), (1e-4, 1e8)][: len(law.setup)])
        offsets = np.array(list(itertools.product(np.linspace(-1, 1, _GRID), repeat=len(ranges)))).T[:, None]
        low, high = ranges.T[..., None, None]
        centre, radius = (low + high) / 2 + np.zeros((len(self.curves), 1)), (high - low) / 2
        for _ in range(_ZOOMS):
            grid = np.clip(centre + radius * offsets, low, high)
            best = np.argmax(law.better * self.curves(self._spend(budget, *np.exp(grid))), axis=1)
            centre, radius = np.take_along_axis(grid, best[None, :, None], axis=2), radius / 2
        return self._spend(budget, *np.exp(centre))

    def _spend(self, budget: Array, params: Array, ratio: Array | None = None) -> Allocation:
        tokens = budget / (FLOPS_PER_PARAMETER_TOKEN * params)
        spent = self.supply | {"params": params}
        if ratio is None:
            return spent | {self.curves.law.progress: tokens}
        return spent | {"pretrain_tokens": tokens * ratio / (1 + ratio), "sft_tokens": tokens / (1 + ratio)}


def least_budget(budgets: Array, margins: Array) -> Array:
    """Where each margin first reaches 0, as budgets rise along the first axis. Infinite if never."""
    enough = margins >= 0
    after = enough.argmax(axis=0, keepdims=True)
    logs, (short, over) = (
        np.take_along_axis(values, np.vstack([np.maximum(after - 1, 0), after]), axis=0)
        for values in (np.log(budgets), margins)
    )
    share = np.divide(over, over - short, out=np.zeros_like(over), where=over > short)
    return np.where(enough.any(axis=0), np.exp(logs[1] - share * (logs[1] - logs[0])), np.inf)
