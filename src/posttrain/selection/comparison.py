"""Sets folders of scores side by side: their means, effect sizes, rank correlations and layer curves."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray
from scipy import stats

from posttrain.core.statistics import CONFIDENCE, Estimate, mean_estimate
from posttrain.core.text import text_table
from posttrain.selection.ordering import effective_rank_of_set
from posttrain.selection.store import ATTENTION, FIELDS, SPECTRAL, StoredScores, residuals

Columns = dict[str, NDArray[np.float64]]
_LENGTH = "response_tokens"
_FEWEST = 3
INCHES, DPI = (11, 5.2), 110


@dataclass(frozen=True)
class ScoredSet:
    name: str
    model: str
    template: str
    max_tokens: int
    rows: int
    means: dict[str, Estimate]
    effects: dict[str, Estimate]
    """Hedges' g against the first set: the difference of means, in standard deviations."""
    correlations: dict[str, dict[str, float]]
    """Spearman's rank correlation between each pair of fields, over this set's rows."""
    layers: list[dict[str, Any]]
    curve_agreement: dict[str, float]
    """The correlation of its layer curves with the first set's, by relative depth."""
    set_rank: float | None = None
    """With the gradient metric, the effective rank of all its rows' gradients together."""
    set_rank_at_equal_rows: float | None = None
    """The same for as many random rows as the smallest set has, since it grows with their number."""


@dataclass(frozen=True)
class Comparison:
    sets: tuple[ScoredSet, ...]
    plot: str | None = None

    @classmethod
    def of(cls, folders: Sequence[StoredScores]) -> Self:
        columns, curves = columns_of(folders), [each.layer_means() for each in folders]
        sets = []
        for at, (scores, own, layers) in enumerate(zip(folders, columns, curves, strict=True)):
            scored = ScoredSet(
                name=str(scores.folder),
                model=scores.settings["model"],
                template=scores.settings["template"],
                max_tokens=scores.settings["max_tokens"],
                rows=len(scores.rows),
                means={name: mean_estimate(_known(values)) for name, values in own.items()},
                effects=effects(own, columns[0]) if at > 0 else {},
                correlations=rank_correlations(own),
                layers=layers,
                curve_agreement=curve_agreement(layers, curves[0]) if at > 0 and layers and curves[0] else {},
            )
            sets.append(replace(scored, **_set_ranks(scores, min(len(each.rows) for each in folders))))
        return cls(tuple(sets))

    def __str__(self) -> str:
        first, *others = self.sets
        facts = ("model", "template", "max_tokens", "rows")
        parts = [
            _table("", {each.name: {name: getattr(each, name) for name in facts} for each in self.sets}, ""),
            _table(f"Mean ({CONFIDENCE:.0%} interval)", {each.name: each.means for each in self.sets}, ".3g"),
        ]
        ranks = {
            each.name: {"all rows": each.set_rank, "at equal rows": each.set_rank_at_equal_rows}
            for each in self.sets
            if each.set_rank
        }
        parts.append(_table("Effective rank of the set", ranks, ".1f"))
        gaps = {each.name: each.effects for each in others}
        agreement = {each.name: each.curve_agreement for each in others}
        parts.append(_table(f"Hedges' g against {first.name}", gaps, "+.2f"))
        parts.append(_table(f"Layer curves' correlation with {first.name}", agreement, ".2f"))
        for each in self.sets:
            number = {name: str(at) for at, name in enumerate(each.correlations, 1)}
            numbered = {
                number[name]: {f"{number[other]:>2} {other}": value for other, value in values.items()}
                for name, values in each.correlations.items()
            }
            parts.append(_table(f"Spearman, {each.name}", numbered, "+.2f"))
        return "\n\n".join(filter(None, [*parts, self.plot and f"The layer curves are drawn in {self.plot}"]))


def _set_ranks(scores: StoredScores, fewest: int) -> dict[str, Any]:
    if not (scores.has_metric("gradient") and scores.rows):
        return {}
    vectors, rows = scores.array("gradient")
    some = np.sort(np.random.default_rng(0).permutation(rows)[:fewest])
    whole = effective_rank_of_set(vectors, rows)
    equal = whole if len(some) in (0, len(rows)) else effective_rank_of_set(vectors, some)
    return {"set_rank": whole, "set_rank_at_equal_rows": equal}


def _table(title: str, columns: dict[str, dict[str, Any]], style: str) -> str:
    names = dict.fromkeys(name for values in columns.values() for name in values)
    body = [[name, *(_cell(values.get(name), style) for values in columns.values())] for name in names]
    return text_table([[title, *columns], *body]) if names else ""


def _cell(value: Any, style: str) -> str:
    if isinstance(value, Estimate):
        value = replace(value, value=round(value.value, 12) + 0.0)  # a mean residual is 0 but for rounding
    return "" if value is None or value != value else format(value, style)


def columns_of(folders: Sequence[StoredScores]) -> list[Columns]:
    """Reads each folder's fields. Its own residuals average zero, so they are fitted again to all the rows
    that the same model scored."""
    columns = [{name: each.column(name) for name in ("prompt_tokens", _LENGTH, *FIELDS)} for each in folders]
    for model in {each.settings["model"] for each in folders}:
        group = [own for own, each in zip(columns, folders, strict=True) if each.settings["model"] == model]
        ends = np.cumsum([len(own[_LENGTH]) for own in group])[:-1]
        for name in SPECTRAL:
            pooled = residuals(
                *(np.concatenate([own[each] for own in group]) for each in (name, "prompt_tokens", _LENGTH))
            )
            for own, part in zip(group, np.split(pooled, ends), strict=True):
                own[f"{name}_residual"] = part
    return [{name: values for name, values in own.items() if len(_known(values))} for own in columns]


def effects(own: Columns, first: Columns) -> dict[str, Estimate]:
    found = {}
    for name in (name for name in own if name in first):
        pair = _known(own[name]), _known(first[name])
        if min(map(len, pair)) >= _FEWEST and any(map(np.ptp, pair)):
            random = np.random.default_rng(0)
            draws = [hedges_g(*[random.choice(each, len(each)) for each in pair]) for _ in range(1000)]
            low, high = np.nanquantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
            found[name] = Estimate(float(hedges_g(*pair)), (float(low), float(high)))
    return found


def hedges_g(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    sizes = len(one), len(other)
    freedom = sum(sizes) - 2
    deviation = np.sqrt((sizes[0] * one.var() + sizes[1] * other.var()) / freedom)
    return (one.mean() - other.mean()) / (deviation or np.nan) * (1 - 3 / (4 * freedom - 1))


def rank_correlations(columns: Columns) -> dict[str, dict[str, float]]:
    table = {name: dict.fromkeys(columns, 1.0) for name in columns}
    for one, other in itertools.combinations(columns, 2):
        both = ~np.isnan(columns[one] + columns[other])
        pair = columns[one][both], columns[other][both]
        varies = both.sum() >= _FEWEST and all(map(np.ptp, pair))
        table[one][other] = table[other][one] = float(stats.spearmanr(*pair).statistic) if varies else np.nan
    return table


def _known(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values[~np.isnan(values)]


def curve(layers: Sequence[dict[str, Any]], projection: str, measure: str) -> NDArray[np.float64]:
    return np.array([each[measure] for each in layers if each["projection"] == projection], dtype=float)


def curve_agreement(one: Sequence[dict[str, Any]], other: Sequence[dict[str, Any]]) -> dict[str, float]:
    """For each measure, the mean over q, k, v and o of Pearson's correlation."""

    def correlation(kind: str, measure: str) -> float:
        curves = [curve(layers, kind, measure) for layers in (one, other)]
        by_depth = [np.interp(np.linspace(0, 1, 101), np.linspace(0, 1, len(each)), each) for each in curves]
        return stats.pearsonr(*by_depth).statistic

    with warnings.catch_warnings(action="ignore"):  # A flat curve correlates with nothing.
        return {name: float(np.mean([correlation(kind, name) for kind in ATTENTION])) for name in SPECTRAL}


def draw(sets: Mapping[str, Sequence[dict[str, Any]]]) -> Figure:
    """A panel for each measure and projection, with a line for each set's layer means."""
    figure = Figure(figsize=INCHES, layout="constrained")
    panels = figure.subplots(len(SPECTRAL), len(ATTENTION), sharex=True)
    for measure, row in zip(SPECTRAL, panels, strict=True):
        for kind, axes in zip(ATTENTION, row, strict=True):
            lines = draw_panel(axes, sets.values(), kind, measure)
            axes.set_title(kind if axes in panels[0] else "")
        row[0].set_ylabel(measure.replace("_", " ").capitalize())
    figure.supxlabel("Depth, from the first layer to the last", fontsize="medium")
    legend = figure.legend(
        lines, list(sets), loc="outside upper center", ncols=min(4, len(sets)), frameon=False
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure


def draw_panel(
    axes: Axes, sets: Iterable[Sequence[dict[str, Any]]], projection: str, measure: str
) -> list[Line2D]:
    """A line for each set, by relative depth, so that models with different numbers of layers compare."""
    axes.set_yscale("log" if measure == "nuclear_norm" else "linear")
    curves = [curve(layers, projection, measure) for layers in sets]
    return [axes.plot(np.linspace(0, 1, len(values)), values)[0] for values in curves]
