"""A law with numbers for its parameters: the best fit, and beside it the fits to resampled data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from posttrain.core.statistics import CONFIDENCE
from posttrain.scaling.law import Law
from posttrain.scaling.points import Array, Points, Values, is_among, members, nearest
from posttrain.scaling.solver import size_term


@dataclass(frozen=True)
class Curves:
    law: Law
    points: Points
    parameters: dict[str, Array]
    """Each is a column. Row 0 is the best fit, and any others are the draws."""

    @classmethod
    def of(cls, law: Law, points: Points, fits: Sequence[Values]) -> Self:
        return cls(law, points, {name: np.array([[fit[name]] for fit in fits]) for name in fits[0]})

    def __len__(self) -> int:
        return len(next(iter(self.parameters.values())))

    def __call__(self, inputs: Values) -> Array:
        """The outcome, with a row for each curve. It may pass the outcome's limits."""
        terms = self.law.terms(self.law.effective(inputs), self.parameters)
        if self.law.per_size:
            return self._coefficient(inputs["params"]) * terms["E"]
        return sum((self.parameters[name] * term for name, term in terms.items()), np.zeros(1))

    def best(self, inputs: Values) -> Array:
        only = replace(self, parameters={name: values[:1] for name, values in self.parameters.items()})
        return np.clip(only(inputs)[0], *self.points.limits)

    def with_pilot(self, pilot: Points) -> Self:
        """The same shapes, with a coefficient for each size of `pilot`."""
        points, parameters = Points.joined([self.points, pilot]), dict(self.parameters)
        for rows in members(pilot.size_index):
            run = pilot.where(rows)
            term = self.law.terms(run.columns, self.parameters)["E"]
            name = size_term(points.sizes[nearest(points.sizes, run["params"])][0])
            parameters[name] = (term @ run[self.law.outcome] / np.sum(term**2, axis=1))[:, None]
        return replace(self, points=points, parameters=parameters)

    def _coefficient(self, params: Array) -> Array:
        """A fitted size has its own. For another, the loss mid-run follows the line through its neighbours.

        The coefficient itself would not do: it is the loss after one sample, far from any measurement.
        """
        sizes = self.points.sizes
        own = np.hstack([self.parameters[size_term(size)] for size in sizes])
        params = np.broadcast_to(params, (len(self), np.shape(params)[-1]))
        closest = np.take_along_axis(own, nearest(sizes, params), axis=1)
        if len(sizes) == 1:
            return closest
        level = np.log(own * self._mid_run(sizes))
        above = np.clip(np.searchsorted(sizes, params), 1, len(sizes) - 1)
        share = np.log(params / sizes[above - 1]) / np.log(sizes[above] / sizes[above - 1])
        low, high = (np.take_along_axis(level, side, axis=1) for side in (above - 1, above))
        modelled = np.exp(low + share * (high - low)) / self._mid_run(params)
        return np.where(is_among(sizes, params), closest, modelled)

    def _mid_run(self, params: Array) -> Array:
        law = self.law
        middle = np.exp(np.mean(np.log(law.stage(self.points.columns))))
        progress = middle / law.stage({"params": params, law.progress: 1})
        return law.terms({"params": params, law.progress: progress}, self.parameters)["E"]


def interval(draws: Array) -> Array:
    """The ends of the central interval of the rows after the first, stretched if need be to hold that one."""
    tail = (1 - CONFIDENCE) / 2
    ordered, outside = np.sort(draws[1:], axis=0), max(round(tail * len(draws)) - 1, 0)
    return np.array([np.minimum(ordered[outside], draws[0]), np.maximum(ordered[-1 - outside], draws[0])])
