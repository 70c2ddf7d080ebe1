"""What a fit reports: its fields, the summary and findings that are printed, and the file that stores it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from posttrain.core import durable, strict_json
from posttrain.core.errors import FORMATS, UserError, explaining_storage_errors, refuse_newer
from posttrain.core.files import expanded, start_of
from posttrain.core.statistics import Interval
from posttrain.core.text import text_table
from posttrain.scaling.laws import efficiency, law_named
from posttrain.scaling.measurements import RejectedPoint
from posttrain.scaling.points import Points, members
from posttrain.scaling.quantities import short, shown, span
from posttrain.scaling.solver import Curves, interval
from posttrain.tables.text import read_pieces

FORMAT = FORMATS["fit"]
_OPENING = re.compile(rb'\{\s*"format": ?\d+,\s*"law": ?"')


@dataclass(frozen=True)
class Parameter:
    value: float
    interval: tuple[float, float | None]
    """The upper end is None if the data set no limit."""
    identified: bool


@dataclass(frozen=True)
class Trial:
    """How well one back-test forecast the points that were hidden from it."""

    points: int
    curves: int
    error: float
    """The mean absolute error."""
    relative_error: float
    naive_error: float
    """The error of carrying forward the last value, or of taking that of the next smaller size."""
    bias: float
    """The mean of forecast minus truth."""
    drift: float
    """The part of the error that is not noise: the root mean square of its mean in each third of a curve."""
    reach: float
    """How many times further than the remaining data the held-out points lay, on average."""


@dataclass(frozen=True)
class Backtest:
    """The two back-tests. Each is None if hiding its points would leave too few to fit."""

    steps: Trial | None
    size: Trial | None

    @property
    def by_name(self) -> dict[str, Trial | None]:
        return {"Late steps": self.steps, "Largest size": self.size}

    def defeats(self) -> list[str]:
        """Returns a warning for each back-test in which the naive forecast did better than the law."""
        return [
            f"On {name}, a naive forecast beat the law: it was off by {trial.naive_error:.3g}, "
            f"and the law by {trial.error:.3g}."
            for name, trial in (("late steps", self.steps), ("the largest size", self.size))
            if trial and trial.error > trial.naive_error
        ]


@dataclass(frozen=True)
class Efficiency:
    """The decades of loss that ten times the training removes, for one size."""

    params: float
    law: float
    interval: Interval
    per_sample: float | None
    """The slope of this size's points alone."""
    per_flop: float | None


@dataclass(frozen=True, repr=False)
class State:
    """The points and the bootstrap draws, which let forecasts be made after the sources are gone."""

    draws: dict[str, list[float]]
    columns: dict[str, list[float | None]]
    run: list[str]
    limits: tuple[float | None, float | None]

    @classmethod
    def of(cls, curves: Curves) -> Self:
        points = curves.points
        low, high = (limit if np.isfinite(limit) else None for limit in points.limits)
        columns: dict[str, list[float | None]] = {
            role: np.where(np.isnan(values), np.array(None), values).tolist()
            if np.isfinite(values).any()
            else []
            for role, values in points.columns.items()
        }
        draws = {name: values.ravel().tolist() for name, values in curves.parameters.items()}
        return cls(draws, columns, points.run.tolist(), (low, high))

    def curves(self, law: str) -> Curves:
        low, high = self.limits
        columns = {
            role: np.array(cells or [None] * len(self.run), float) for role, cells in self.columns.items()
        }
        limits = (-np.inf if low is None else low, np.inf if high is None else high)
        parameters = {name: np.array(values)[:, None] for name, values in self.draws.items()}
        return Curves(law_named(law, columns), Points(columns, np.array(self.run), limits), parameters)


@dataclass(frozen=True)
class Fit:
    format: int
    law: str
    formula: str
    parameters: dict[str, Parameter]
    r2: float
    r2_of_size_alone: float | None
    """What a constant for each size scores. Only what `r2` adds to it is the law's doing."""
    backtest: Backtest
    points: int
    resampled_by: str
    """Size, run or block: the largest unit that there were enough of to base the intervals on."""
    efficiency: tuple[Efficiency, ...]
    findings: tuple[str, ...]
    warnings: tuple[str, ...]
    columns: dict[str, str]
    rejected: tuple[RejectedPoint, ...]
    state: State

    def __str__(self) -> str:
        baseline = "" if self.r2_of_size_alone is None else f" (size alone: {self.r2_of_size_alone:.3f})"
        renamed = [f"{role} from {column}" for role, column in self.columns.items() if role != column]
        parameters = [
            [name, shown(each.value), span(*each.interval), "" if each.identified else "not identified"]
            for name, each in self.parameters.items()
        ]
        errors = [[name, *_errors(trial)] for name, trial in self.backtest.by_name.items()]
        sections = [
            f"{self.law}: {self.formula}\n{self.points:,} points{''.join(f', {each}' for each in renamed)}. "
            f"R² {self.r2:.3f}{baseline}.",
            text_table([["", "Value", f"90% interval, by {self.resampled_by}", ""], *parameters]),
            text_table([["Held out", "Error", "Naive forecast's"], *errors]),
            _efficiency_table(self.efficiency),
            "\n".join(self.findings),
        ]
        return "\n\n".join(filter(None, sections))


@dataclass(frozen=True)
class GroupedFit:
    """A separate fit for each value of the `--group` column."""

    format: int
    law: str
    group: str
    groups: dict[str, Fit]
    unfitted: dict[str, str]
    """Why each of the other groups has no fit."""

    def __str__(self) -> str:
        fits = list(self.groups.values())
        names = dict.fromkeys(name for fit in fits for name in fit.parameters)
        sizes = sorted({each.params for fit in fits for each in fit.efficiency})
        table = text_table(
            [
                [self.group, *self.groups],
                ["Points", *(f"{fit.points:,}" for fit in fits)],
                *([name, *(_parameter(fit.parameters.get(name)) for fit in fits)] for name in names),
                *([f"k at {short(size)}", *(_efficiency_at(fit, size) for fit in fits)] for size in sizes),
                ["R²", *(f"{fit.r2:.3f}" for fit in fits)],
                ["Late steps", *(_beside_naive(fit.backtest.steps) for fit in fits)],
                ["Largest size", *(_beside_naive(fit.backtest.size) for fit in fits)],
            ]
        )
        legend = "In brackets, 90% intervals; ? means not identified. The last two rows are held-out errors."
        findings = [f"{name}: {line}" for name, fit in self.groups.items() for line in fit.findings]
        return "\n".join([f"{self.law}: {fits[0].formula}", "", table, "", legend, *findings])


def _errors(trial: Trial | None) -> list[str]:
    if trial is None:
        return ["too few data", ""]
    return [f"{trial.error:.3g} ({trial.relative_error:.1%})", f"{trial.naive_error:.3g}"]


def _beside_naive(trial: Trial | None) -> str:
    return f"{trial.error:.3g}, naive {trial.naive_error:.3g}" if trial else "too few data"


def _parameter(each: Parameter | None) -> str:
    if each is None:
        return ""
    return f"{shown(each.value)}{'' if each.identified else '?'} ({span(*each.interval)})"


def _efficiency_at(fit: Fit, size: float) -> str:
    return "".join(
        f"{each.law:.4f} ({span(*each.interval)})" for each in fit.efficiency if each.params == size
    )


def _efficiency_table(sizes: Sequence[Efficiency]) -> str:
    rows = [
        [short(each.params), f"{each.law:.4f}", span(*each.interval)]
        + ["" if slope is None else f"{slope:.4f}" for slope in (each.per_sample, each.per_flop)]
        for each in sizes
    ]
    heading = ["Size", "Efficiency k", "90% interval", "Measured per sample", "Measured per FLOP"]
    return text_table([heading, *rows]) if rows else ""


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


def _slope(points: Points, role: str) -> float | None:
    points = points.where(points["loss"] > 0)
    if not points.has(role) or len(np.unique(points[role])) < 2:
        return None
    return -float(np.polyfit(np.log(points[role]), np.log(points["loss"]), 1)[0])


def findings(points: Points, sizes: tuple[Efficiency, ...], n0: Parameter) -> list[str]:
    """Says in words how an RL law's learning efficiency varies with size, and what reusing problems did."""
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


def write_fit(fit: Fit | GroupedFit, path: Path) -> None:
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(path, strict_json.dumps(fit) + "\n")


def is_fit(path: Path) -> bool:
    """Looks only at how the file starts, so that a fit that was cut short may be replaced too."""
    return bool(_OPENING.match(start_of(path, 256)))


def read_fit(name: str, group: str | None = None) -> Fit:
    stored = read_fits(expanded(name))
    if isinstance(stored, Fit):
        if group is not None:
            raise UserError(f"{name} holds one fit and no groups. Leave out --group.")
        return stored
    if group is None and len(stored.groups) == 1:
        return next(iter(stored.groups.values()))
    if group not in stored.groups:
        raise UserError(
            f"{name} has a fit for each {stored.group}. Give --group: {', '.join(stored.groups)}."
        )
    return stored.groups[group]


def read_fits(path: Path) -> Fit | GroupedFit:
    try:
        document = json.loads("".join(read_pieces(path, 1 << 20)))
        refuse_newer("fit", document["format"], path, "fit again")
        kind: Any = GroupedFit if "groups" in document else Fit
        stored: Fit | GroupedFit = TypeAdapter(kind).validate_python(document)
        for fit in stored.groups.values() if isinstance(stored, GroupedFit) else [stored]:
            _check(fit)
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Fit it first, with `posttrain fit --out FIT.json`.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (ValueError, LookupError, TypeError, RecursionError, EOFError):
        raise UserError(
            f"{path} is not a fit, or is damaged. Write one with `posttrain fit --out`."
        ) from None
    return stored


def _check(fit: Fit) -> None:
    """Raises a `ValueError` unless the stored curves give a finite value at every stored point."""
    curves = fit.state.curves(fit.law)
    points = curves.points
    with np.errstate(all="ignore"):
        values = curves(points.where(np.ones(len(points), bool)).columns)  # A short column raises here.
    if len(curves) < 3 or not values.size or not np.isfinite(values[0] - points[curves.law.outcome]).all():
        raise ValueError
