"""Train every arm on several seeds, and write a table and a plot.

Finished runs are saved, so the same command resumes, and a larger --seeds adds to the study.
"""

import argparse
import sys
from statistics import fmean

from benchmarks.alignment import report
from benchmarks.trials import Ledger, Trial, conduct, study_parser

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
        "backward": "integer",  # Only the aligned arm could sample its gradients.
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
    parser = study_parser("alignment", __doc__, "HuggingFaceTB/SmolLM2-135M")
    add = parser.add_argument
    add("--data", default="builtin:arithmetic", help="training problems")
    add("--eval-data", default="builtin:arithmetic:test", help="held-out problems")
    add("--quant", default="w4a16", help="of every arm but full precision")
    add("--updates", type=int, default=4, help="optimiser steps for each rollout")
    add(
        "--lrs",
        type=float,
        nargs="+",
        default=[1e-5],
        help="with several, a pilot run of each picks an arm's",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
