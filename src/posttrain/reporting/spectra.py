"""The section about scored data sets."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from posttrain.core.statistics import Estimate
from posttrain.core.text import counted
from posttrain.reporting.blocks import Block, Charts, Finding, Pen, Remarks, Section, Table, cell
from posttrain.reporting.charts import SMALL, chart, pens_for
from posttrain.reporting.outcomes import difference, is_clear
from posttrain.selection import comparison
from posttrain.selection.comparison import Comparison, ScoredSet
from posttrain.selection.store import ATTENTION, FIELDS, SPECTRAL, StoredScores

_LENGTH = "response_tokens"
_HEADLINE_FIELDS = ("effective_rank", *FIELDS, _LENGTH)
"""The conclusion is about the first of these that every set has."""


def section(scores: Mapping[str, StoredScores]) -> Section:
    sets = dict(zip(scores, Comparison.of(list(scores.values())).sets, strict=True))
    fields = [
        field
        for field in (_LENGTH, *FIELDS)
        if any(field in each.means for each in sets.values())
        and not (field.endswith("_residual") and len(sets) == 1)  # a lone set's average zero
    ]
    cells = [["Data", "Rows", *(_words(field).capitalize() for field in fields)]]
    cells += [
        [f"{name}\n{each.model}", f"{each.rows:,}", *(_mean(each, field) for field in fields)]
        for name, each in sets.items()
    ]
    heading, *rows = cells if len(sets) > len(fields) else [list(each) for each in zip(*cells, strict=True)]
    blocks: list[Block] = [
        _layer_charts({name: each for name, each in sets.items() if each.layers}),
        Table(heading, rows),
        Remarks(["Means over the rows. A residual is the score's logarithm, less what length explains."]),
    ]
    return Section("Data scores", _finding(sets), blocks)


def _finding(sets: Mapping[str, ScoredSet]) -> Finding:
    field = next(each for each in _HEADLINE_FIELDS if all(each in own.means for own in sets.values()))
    order = sorted(sets, key=lambda name: sets[name].means[field].value)
    top, bottom = sets[order[-1]], sets[order[0]]
    if len(sets) == 1:
        with_length = top.correlations[field][_LENGTH]
        return Finding(
            f"Over {counted(top.rows, 'row')} of {order[0]}, mean {_words(field)} is {top.means[field]:.4g}.",
            f"Its rank correlation with the response's length is {with_length:+.2f}."
            if abs(with_length) <= 1
            else "",
        )
    sentence = (
        f"Mean {_words(field)} is highest in {order[-1]}, at {top.means[field].value:.4g}, "
        f"and lowest in {order[0]}, at {bottom.means[field].value:.4g}."
    )
    if len({(each.model, each.template, each.max_tokens) for each in sets.values()}) > 1:
        return Finding(
            sentence, "The sets differ in model, template or --max-tokens, so the gap may not be the data's."
        )
    gap = difference(top.means[field], bottom.means[field])
    finding = Finding(sentence, f"The gap is {gap:.3g}{'' if is_clear(gap) else ', which may be noise'}.")
    if (residual := f"{field}_residual") not in top.means.keys() & bottom.means.keys():
        return finding
    logs = difference(top.means[residual], bottom.means[residual])
    ends = logs.interval and (math.expm1(logs.interval[0]), math.expm1(logs.interval[1]))
    raw = top.means[field].value / bottom.means[field].value - 1
    return finding.adding(
        f"That is {raw:+.0%}; with length controlled, it is {Estimate(math.expm1(logs.value), ends):+.0%}."
    )


def _layer_charts(sets: Mapping[str, ScoredSet]) -> Charts:
    pens = pens_for(sets)
    charts = [
        chart(
            f"{_words(measure).capitalize()}, {projection}",
            "",
            partial(_draw_layers, list(sets.values()), list(pens.values()), projection, measure),
            SMALL,
        )
        for measure in (SPECTRAL if sets else ())
        for projection in ATTENTION
    ]
    return Charts(charts, list(pens.items()), size="small")


def _draw_layers(
    sets: Sequence[ScoredSet], pens: Sequence[Pen], projection: str, measure: str, axes: Axes
) -> None:
    lines = comparison.draw_panel(axes, [each.layers for each in sets], projection, measure)
    for line, pen in zip(lines, pens, strict=True):
        line.set(color=pen.colour, linestyle=pen.dashes, linewidth=1.3)
    axes.set_xticks([0, 0.5, 1], ["first", "layer", "last"])
    if axes.get_yscale() == "log":
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)),
            major_formatter=StrMethodFormatter("{x:g}"),
            minor_formatter=NullFormatter(),
        )


def _mean(scored: ScoredSet, field: str) -> str:
    style = ",.0f" if field == _LENGTH else "+.2f" if field.endswith("_residual") else ".3g"
    return cell(format(scored.means[field], style)) if field in scored.means else ""


def _words(field: str) -> str:
    return field.replace("_", " ")
