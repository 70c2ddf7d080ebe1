"""A fit as `--json` prints it and FIT.json stores it.

Writing and reading FIT.json.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from posttrain.core import durable, strict_json
from posttrain.core.errors import FORMATS, UserError, explaining_storage_errors, refuse_newer
from posttrain.core.files import expanded, start_of
from posttrain.core.text import text_table
from posttrain.scaling.backtest import Backtest, Trial
from posttrain.scaling.findings import Efficiency
from posttrain.scaling.laws import law_named
from posttrain.scaling.measurements import RejectedPoint
from posttrain.scaling.points import Points
from posttrain.scaling.quantities import short, shown, span
from posttrain.scaling.solver import Curves, Parameter
from posttrain.tables.text import read_pieces

FORMAT = FORMATS["fit"]


@dataclass(frozen=True, repr=False)
class State:
    """All that forecasts need, so that the sources may move or go."""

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
        sections = [
            f"{self.law}: {self.formula}\n{self.points:,} points{''.join(f', {each}' for each in renamed)}. "
            f"R² {self.r2:.3f}{baseline}.",
            text_table(
                [
                    ["", "Value", f"90% interval, by {self.resampled_by}", ""],
                    *(
                        [
                            name,
                            shown(each.value),
                            span(*each.interval),
                            "" if each.identified else "not identified",
                        ]
                        for name, each in self.parameters.items()
                    ),
                ]
            ),
            text_table(
                [
                    ["Held out", "Error", "Naive forecast's"],
                    ["Late steps", *_errors(self.backtest.steps)],
                    ["Largest size", *_errors(self.backtest.size)],
                ]
            ),
            _efficiency_table(self.efficiency),
            "\n".join(self.findings),
        ]
        return "\n\n".join(filter(None, sections))


@dataclass(frozen=True)
class GroupedFit:
    """What `--group` gives."""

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
    return (
        "" if each is None else f"{shown(each.value)}{'?' * (not each.identified)} ({span(*each.interval)})"
    )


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


_OPENING = re.compile(rb'\{\s*"format": ?\d+,\s*"law": ?"')


def write_fit(fit: Fit | GroupedFit, path: Path) -> None:
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        durable.write_text(path, strict_json.dumps(fit) + "\n")


def is_fit(path: Path) -> bool:
    """By how it starts, which holds for a fit that was cut short, too."""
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
        stored: Fit | GroupedFit = TypeAdapter(GroupedFit if "groups" in document else Fit).validate_python(
            document
        )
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
    """A whole fit can work out its own points."""
    curves = fit.state.curves(fit.law)
    with np.errstate(all="ignore"):
        values = curves(curves.points.where(np.ones(len(curves.points), bool)).columns)
    if (
        len(curves) < 3
        or not values.size
        or not np.isfinite(values[0] - curves.points[curves.law.outcome]).all()
    ):
        raise ValueError
