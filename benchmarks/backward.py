"""Whether the cheaper backward passes learn as well as the exact one, paired by seed.

Finished runs are saved, so the same command resumes, and a larger --seeds adds to the study.
"""

import argparse
import sys
from statistics import fmean

from benchmarks import markdown
from benchmarks.trials import Ledger, Trial, accuracies, conduct, pooled, study_parser, with_interval

EXACT = "fp32"


def study(args: argparse.Namespace) -> str:
    ledger = Ledger(args.out / "trials.json", args.workers)
    shared = {"model": args.model, "data": "builtin:arithmetic", "eval_data": "builtin:arithmetic:test"}
    trials = {
        arm: [
            Trial(shared | {"backward": arm, "seed": seed}, args.steps, args.rows)
            for seed in range(args.seeds)
        ]
        for arm in (EXACT, *args.arms)
    }
    ledger.complete([trial for of_seed in zip(*trials.values(), strict=True) for trial in of_seed])
    runs = {arm: [*map(ledger.outcome, each)] for arm, each in trials.items()}
    exact = accuracies(runs[EXACT], "policy")
    return markdown.table(
        [
            {
                "`--backward`": f"`{arm}`",
                "Held-out accuracy": with_interval(scores := accuracies(each, "policy")),
                f"Less `{EXACT}`, paired by seed": "" if arm == EXACT else with_interval(scores - exact, "+"),
                "Seconds a step": f"{fmean(pooled(each, 'seconds')):.1f}",
            }
            for arm, each in runs.items()
        ]
    )


def main(argv: list[str] | None = None) -> int:
    parser, cheaper = study_parser("backward", __doc__, "HuggingFaceTB/SmolLM2-135M"), ["integer", "sampled"]
    parser.add_argument("--arms", nargs="+", default=cheaper, choices=cheaper, help="to set against fp32")
    return conduct(study, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
