"""`posttrain trial` on a pool of the paper's instruction sets.

The spectra are those of `findings`. The four classic metrics are the values that the authors published.
"""

import argparse
import sys
from pathlib import Path

import tomli_w

import posttrain
from benchmarks.spectra import sets
from posttrain.selection.store import part_of
from posttrain.tables import read_rows, write_rows

SCORES = [
    "effective_rank",
    "effective_rank_residual",
    "nuclear_norm",
    *map(str.lower, sets.METRICS),
    "length",
]


def main(argv: list[str] | None = None) -> int:
    parser = sets.parser(__doc__)
    add = parser.add_argument
    add("--eval-data", required=True, default=argparse.SUPPRESS, help="instructions from elsewhere")
    add("--eval-rows", type=int, default=40, help="from its top")
    add("--tokens", type=int, default=6000, help="in each selection")
    add("--seeds", type=int, default=3, help="for each score")
    add("--steps", type=int, default=8, help="of each run")
    add("--lr", type=float, default=1e-4, help="of each run")
    add("--quant", default="none", help="of each run")
    add("--by", nargs="+", default=SCORES, help="the scores to try, beside random")
    args = parser.parse_args(argv)
    pool = _pool(args)
    (further := args.out / "sft.toml").write_text(
        tomli_w.dumps({"lr": args.lr, "quant": args.quant, "eval_limit": args.eval_rows})
    )
    passed_on = {
        name: getattr(args, name) for name in ("eval_data", "tokens", "seeds", "steps", "by", "workers")
    }
    print(posttrain.trial(pool, out=args.out / "trial", sft=further, **passed_on))
    return 0


def _pool(args: argparse.Namespace) -> Path:
    """One folder of scores for all the sets, from their logs, so that no row is scored twice."""
    folders = sets.score(args, [(args.model, name, args.rows) for name in sets.INSTRUCTIONS])
    distinct = {
        line["digest"]: (row, line)
        for folder, name in zip(folders, sets.INSTRUCTIONS.values(), strict=True)
        for row, line in zip(
            read_rows(args.data / f"{name}.jsonl"), part_of(folder, "spectrum"), strict=False
        )
    }
    rows, lines = zip(*distinct.values(), strict=True)
    write_rows(rows, data := args.out / "pool.jsonl")
    job = {"model": args.model, "data": data, "out": args.out / "pool", "template": "plain"}
    posttrain.score(**job, limit=1)
    logs = {"spectrum": lines} | {
        metric.lower(): [
            {"digest": digest, metric.lower(): row.values.get(column)}
            for digest, (row, _) in distinct.items()
        ]
        for metric, column in sets.METRICS.items()
    }
    for metric, values in logs.items():
        (part := part_of(job["out"], metric)).cut_after(-1)
        part.append(line | {"row": at} for at, line in enumerate(values))
    return Path(posttrain.score(**job).out)


if __name__ == "__main__":
    sys.exit(main())
