"""The four findings of the gradient-spectra paper, raw and with length controlled."""

import itertools
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import markdown
from benchmarks.spectra import sets
from posttrain.selection import comparison
from posttrain.selection.comparison import Columns
from posttrain.selection.store import SPECTRAL, StoredScores

FIELDS = {
    f"{name.replace('_', ' ').capitalize()}{label}": name + kind
    for kind, label in (("", ""), ("_residual", ", residual"), ("_window", ", window"))
    for name in SPECTRAL
}


def main(argv: list[str] | None = None) -> int:
    parser = sets.parser(__doc__)
    parser.add_argument(
        "--others", nargs="+", default=["HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2"], help="models"
    )
    parser.add_argument("--family-rows", type=int, default=8, help="of one set, for each model")
    args = parser.parse_args(argv)
    models = [args.model, *args.others]
    jobs = [(args.model, name, args.rows) for name in reversed(sets.FILES)]
    folders = [
        *map(
            StoredScores.read,
            sets.score(args, jobs + [(each, "IFD high", args.family_rows) for each in models]),
        )
    ]
    main_folders, families = folders[: len(jobs)][::-1], folders[len(jobs) :]

    columns = dict(zip(sets.FILES, comparison.columns_of(main_folders), strict=True))
    layers = {Path(model).name: each.layer_means() for model, each in zip(models, families, strict=True)}
    tables = [_means(columns), _contrasts(columns), _against_length(columns), _families(layers)]
    text = "\n\n".join(map(markdown.table, tables)) + "\n"
    (args.out / "findings.md").write_text(text, encoding="utf-8")
    _plot(columns).savefig(args.out / "spectra.png", dpi=110)
    comparison.draw(layers).savefig(args.out / "families.png", dpi=110)
    print(text, end="")
    return 0


def _pooled(columns: dict[str, Columns], names: list[str]) -> Columns:
    def values(name: str, field: str) -> np.ndarray:
        return columns[name].get(field, np.full_like(columns[name]["response_tokens"], np.nan))

    return {
        field: np.concatenate([values(name, field) for name in names])
        for field in ("response_tokens", *FIELDS.values())
    }


def _means(columns: dict[str, Columns]) -> list[dict[str, str]]:
    shown = {
        "Response tokens": ("response_tokens", ".0f"),
        "Nuclear norm": ("nuclear_norm", ".2f"),
        "Effective rank": ("effective_rank", ".1f"),
    }
    return [
        {"Set": name}
        | {label: format(own[field].mean(), style) for label, (field, style) in shown.items()}
        | {"Rows with a window": str(np.isfinite(own.get("effective_rank_window", [])).sum())}
        for name, own in columns.items()
    ]


def _contrasts(columns: dict[str, Columns]) -> list[dict[str, str]]:
    pairs = {f"{metric}, high − low": ([f"{metric} high"], [f"{metric} low"]) for metric in sets.METRICS}
    pairs["Reasoning − the four high sets"] = [*sets.REASONING], [f"{metric} high" for metric in sets.METRICS]
    effects = {
        label: comparison.effects(*(_pooled(columns, names) for names in pair))
        for label, pair in pairs.items()
    }
    return [
        {"Hedges' g": label}
        | {name: f"{own[field]:+.1f}" if field in own else "" for name, field in FIELDS.items()}
        for label, own in effects.items()
    ]


def _against_length(columns: dict[str, Columns]) -> list[dict[str, str]]:
    correlations = comparison.rank_correlations(_pooled(columns, [*columns]))["response_tokens"]
    return [
        {"Spearman": "With response length"}
        | {name: f"{correlations[field]:+.2f}" for name, field in FIELDS.items()}
    ]


def _families(layers: dict[str, list[dict]]) -> list[dict[str, str]]:
    def agreement(one: str, other: str, kind: str) -> dict[str, float]:
        renamed = (
            [line | {name: line[name + kind] for name in SPECTRAL} for line in layers[each]]
            for each in (one, other)
        )
        return {name + kind: value for name, value in comparison.curve_agreement(*renamed).items()}

    rows = []
    for one, other in itertools.combinations(layers, 2):
        values = agreement(one, other, "") | agreement(one, other, "_window")
        rows.append(
            {"Correlation of layer curves": f"{one}, {other}"}
            | {name: f"{values[field]:+.2f}" for name, field in FIELDS.items() if field in values}
        )
    return rows


def _plot(columns: dict[str, Columns]) -> Figure:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    groups = {
        "Low by a metric": [name for name in columns if name.endswith("low")],
        "High by a metric": [name for name in columns if name.endswith("high")],
        "Reasoning traces": [*sets.REASONING],
    }
    for axes, (title, field) in zip(figure.subplots(2, 3, sharex=True).T.flat, FIELDS.items(), strict=True):
        for label, names in groups.items():
            own = _pooled(columns, names)
            axes.scatter(own["response_tokens"], own[field], s=7, alpha=0.6, label=label)
        axes.set(title=title, xscale="log", yscale="log" if field in SPECTRAL else "linear")
    figure.supxlabel("Response tokens", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    sys.exit(main())
