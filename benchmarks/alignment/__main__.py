"""Train every arm on several seeds, and write a table and a plot.

Finished runs are saved, so the same command resumes, and a larger --seeds adds to the study.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.alignment import report
from benchmarks.trials import Ledger, Trial, conduct

PILOT_SEED = 1000
# Each is a set of flags for `posttrain rl`.
ARMS: dict[str, dict[str, str]] = {
    "Full precision": {"quant": "none"},
    "Unaligned": {"align": "off", "correction": "none"},
    "Unaligned, truncated IS": {"align": "off", "correction": "truncated"},
    "Aligned": {},
}


def main(argv: list[str] | None = None) -> int:
    return conduct(_study, _parser().parse_args(argv))


def _study(args: argparse.Namespace) -> str:
    ledger = Ledger(args.out / "trials.json", args.workers)
    shared = {
        "model": args.model,
        "data": args.data,
        "eval_data": args.eval_data,
        "quant": args.quant,
        "updates_per_rollout": args.updates,
    }

    def pilot(arm: str, lr: float) -> Trial:
        flags = shared | ARMS[arm] | {"lr": lr, "seed": PILOT_SEED}
        return Trial(flags, args.steps, args.rows, pilot=True)

    def full(arm: str, seed: int) -> Trial:
        return Trial(shared | ARMS[arm] | {"lr": lrs[arm], "seed": seed}, args.steps, args.rows, masters=True)

    start, seeds = Trial(shared, steps=0, rows=args.rows, masters=True), range(args.seeds)
    ledger.complete([start])
    lrs, pilots = dict.fromkeys(ARMS, args.lrs[0]), {}
    if len(args.lrs) > 1:
        ledger.complete([pilot(arm, lr) for arm in ARMS for lr in args.lrs])
        for arm in ARMS:
            pilots[arm] = {lr: fmean(ledger.outcome(pilot(arm, lr))["policy"]) for lr in sorted(args.lrs)}
            lrs[arm] = max(pilots[arm], key=pilots[arm].get)  # A tie goes to the lowest.
    ledger.complete([full(arm, seed) for seed in seeds for arm in ARMS])
    untrained = ledger.outcome(start)
    runs = {arm: [ledger.outcome(full(arm, seed)) for seed in seeds] for arm in ARMS}
    text = report.tables(untrained, runs, lrs, pilots)
    (args.out / "report.md").write_text(text, encoding="utf-8")
    report.plot(untrained, runs, args.out / "alignment.png")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.alignment",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/alignment"), help="holds the trials, the report and the plot")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub id or a folder")
    add("--data", default="builtin:arithmetic", help="training problems")
    add("--eval-data", default="builtin:arithmetic:test", help="held-out problems")
    add("--quant", default="w4a16", help="of every arm but full precision")
    add("--updates", type=int, default=4, help="optimiser steps for each rollout")
    add("--seeds", type=int, default=5, choices=range(2, 100), metavar="N", help="for each arm; 2 or more")
    add("--steps", type=int, default=24, help="of each run")
    add("--rows", type=int, default=300, help="held-out problems to evaluate on")
    add(
        "--lrs",
        type=float,
        nargs="+",
        default=[1e-5],
        help="with several, a pilot run of each picks an arm's",
    )
    add("--workers", type=int, default=2, help="runs at once, each on one thread and about 4 GB")
    return parser


if __name__ == "__main__":
    sys.exit(main())
