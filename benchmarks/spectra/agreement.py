"""Our IFD and a local judge, beside the values that the paper's authors published for the same rows."""

import sys

import numpy as np
from scipy import stats

import posttrain
from benchmarks import markdown
from benchmarks.spectra import sets
from posttrain.selection.store import StoredScores
from posttrain.tables import read_rows, write_rows


def main(argv: list[str] | None = None) -> int:
    parser = sets.parser(__doc__)
    parser.add_argument("--ifd-model", default="openai-community/gpt2", help="the authors' choice")
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a chat model")
    parser.set_defaults(rows=6)
    args = parser.parse_args(argv)
    rows = [
        row
        for name in sets.INSTRUCTIONS.values()
        for row in [*read_rows(args.data / f"{name}.jsonl")][: args.rows]
    ]
    write_rows(rows, data := args.out / f"agreement-{args.rows}.jsonl")
    job = {"data": data, "out": data.with_suffix(""), "model": args.ifd_model, "judge": args.judge}
    scores = StoredScores.read(posttrain.score(**job, metrics="ifd,instag,difficulty", template="plain").out)
    table = []
    for metric, column in list(sets.METRICS.items())[:3]:
        ours, theirs = (
            scores.column(metric.lower()),
            np.array([rows[line["row"]].values.get(column) for line in scores.rows], float),
        )
        published = np.isfinite(theirs)
        ours, theirs = ours[known := published & np.isfinite(ours)], theirs[known]
        table.append(
            {
                "Metric": metric,
                "Rows with a value": f"{len(ours)} of {published.sum()}",
                "Spearman": f"{stats.spearmanr(ours, theirs).statistic:+.4f}"
                if len(set(ours)) > 1
                else "undefined",
                "Median relative error": f"{np.median(abs(ours / theirs - 1)):.1g}" if len(ours) else "",
            }
        )
    print(markdown.table(table))
    return 0


if __name__ == "__main__":
    sys.exit(main())
