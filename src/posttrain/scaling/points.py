"""Measurements as columns of numbers, and the ways that they group into sizes, curves and runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Values = Mapping[str, Any]
"""Numbers or arrays by name, which broadcast against each other."""

SAME_SIZE = 1.02
"""Sizes within this ratio are one size, so that `135M` finds a model of 134,515,008 parameters."""


@dataclass(frozen=True)
class Points:
    columns: dict[str, Array]
    """An array of shape (points,) for each role. Roles that the law does not use may hold NaN."""
    run: Array
    """The name of each point's run."""
    limits: tuple[float, float] = (0.0, np.inf)
    """What the outcome can be: 0 to 1 for an accuracy."""

    def __len__(self) -> int:
        return len(self.run)

    def __getitem__(self, role: str) -> Array:
        return self.columns[role]

    def where(self, chosen: Array) -> Self:
        columns = {role: values[chosen] for role, values in self.columns.items()}
        return replace(self, columns=columns, run=self.run[chosen])

    @classmethod
    def joined(cls, parts: Sequence["Points"]) -> Self:
        columns = {role: np.concatenate([part[role] for part in parts]) for role in parts[0].columns}
        lows, highs = zip(*(part.limits for part in parts), strict=True)
        return cls(columns, np.concatenate([part.run for part in parts]), (min(lows), max(highs)))

    def rescaled(self, role: str, top: float) -> Self:
        """Converts `role` between fractions and percentages, so that its upper limit becomes `top`."""
        return replace(
            self, columns=self.columns | {role: self[role] * top / self.limits[1]}, limits=(0, top)
        )

    def counts(self, role: str, unit: str) -> bool:
        """Whether `role` is a copy of `unit`, as `flops` is of `step` when a log counts only steps."""
        return self.has(unit) and np.array_equal(self[role], self[unit])

    def has(self, role: str) -> bool:
        return role in self.columns and bool(np.isfinite(self[role]).all())

    def having(self, role: str) -> Self:
        return self.where(np.isfinite(self[role]) if role in self.columns else np.zeros(len(self), bool))

    @cached_property
    def sizes(self) -> Array:
        return distinct(self["params"]) if self.has("params") else np.array([])

    @cached_property
    def size_index(self) -> Array:
        return nearest(self.sizes, self["params"]) if self.has("params") else np.zeros(len(self), int)

    def labels(self, roles: Iterable[str], *others: Array) -> Array:
        """Numbers the points, giving the same label to those that agree in all of `roles` and `others`."""
        keys = [self.size_index if role == "params" else self[role] for role in roles]
        codes = [np.unique(key, return_inverse=True)[1] for key in (np.zeros(len(self)), *keys, *others)]
        return np.unique(codes, axis=1, return_inverse=True)[1].ravel()


def members(labels: Array) -> list[Array]:
    """Returns the positions of the points that hold each label, in the order of the labels."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def distinct(values: Array) -> Array:
    """Returns the values in ascending order, without those that are within `SAME_SIZE` of a smaller one."""
    kept: list[float] = []
    for value in np.unique(values):
        if not kept or value > kept[-1] * SAME_SIZE:
            kept.append(value)
    return np.array(kept)


def nearest(known: Array, values: Any) -> Array:
    """The position in ascending `known` that is closest to each value, by ratio."""
    return np.searchsorted(np.sqrt(known[1:] * known[:-1]), values)


def is_among(known: Array, values: Any) -> Array:
    return np.abs(np.log(values / known[nearest(known, values)])) <= np.log(SAME_SIZE)
