"""What the study of RL scaling asked of its runs, answered for the user's."""

from dataclasses import dataclass

import numpy as np

from posttrain.core.statistics import Interval
from posttrain.scaling.laws import efficiency
from posttrain.scaling.points import Points, members
from posttrain.scaling.quantities import short
from posttrain.scaling.solver import Curves, Parameter, interval


@dataclass(frozen=True)
class Efficiency:
    """The decades of loss that ten times the training removes, for one size."""

    params: float
    law: float
    interval: Interval
    per_sample: float | None
    """The slope of this size's points alone."""
    per_flop: float | None


def efficiencies(curves: Curves) -> tuple[Efficiency, ...]:
    points = curves.points
    slopes = efficiency(points.sizes, curves.parameters)
    return tuple(
        Efficiency(
            float(size),
            float(slope),
            (float(low), float(high)),
            per_sample=_slope(points.where(rows), "samples"),
            per_flop=_slope(points.where(rows), "flops"),
        )
        for size, slope, low, high, rows in zip(
            points.sizes, slopes[0], *interval(slopes), members(points.size_index), strict=True
        )
    )


def findings(points: Points, sizes: tuple[Efficiency, ...], n0: Parameter) -> list[str]:
    if len(sizes) == 1:
        return _reuse(points)
    small, large = sizes[0], sizes[-1]
    lines = [
        f"Per {unit}, {short(large.params)} learns {'faster' if last > first else 'no faster'} than "
        f"{short(small.params)}: ten times the training takes {1 - 10**-last:.1%} off its loss, "
        f"against {1 - 10**-first:.1%}."
        for unit, first, last in (
            ("sample", small.per_sample, large.per_sample),
            ("FLOP", small.per_flop, large.per_flop),
        )
        if first is not None and last is not None
    ]
    if n0.identified:
        lines.append(
            f"Efficiency saturates with size: it reaches half of its limit at {short(n0.value)} and 90% at "
            f"{short(9 * n0.value)}. {short(large.params)} has {1 / (1 + n0.value / large.params):.0%}."
        )
    else:
        lines.append("These runs do not show at what size efficiency saturates.")
    return lines + _reuse(points)


def _slope(points: Points, role: str) -> float | None:
    points = points.where(points["loss"] > 0)
    if not points.has(role) or len(np.unique(points[role])) < 2:
        return None
    return -float(np.polyfit(np.log(points[role]), np.log(points["loss"]), 1)[0])


def _reuse(points: Points) -> list[str]:
    """Compares runs of one size and length that drew on more or fewer problems."""
    if not (points.has("prompts") and points.has("unique_prompts")):
        return []
    last = [rows[points["prompts"][rows].argmax()] for rows in members(points.labels(["params"], points.run))]
    ends, lines = points.where(np.array(last)), []
    for rows in members(ends.labels(["params", "prompts"])):
        alike = ends.where(rows)
        reuse = np.round(alike["prompts"] / alike["unique_prompts"])
        if len(levels := np.unique(reuse)) > 1:
            losses = ", ".join(
                f"{alike['loss'][reuse == level].mean():.3f} at {level:.0f}×" for level in levels
            )
            size, prompts = short(alike["params"][0]), short(alike["prompts"][0])
            lines.append(f"By reuse of problems, the loss of {size} after {prompts} prompts was {losses}.")
    return lines
