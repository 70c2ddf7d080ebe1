"""TBPO beside GRPO and GSPO, where it should matter: long responses, plain 4-bit rounding, several updates.

Finished runs are saved, so the same command resumes, and a larger --seeds adds to the study.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from benchmarks import markdown
from benchmarks.trials import Ledger, Trial, accuracies, conduct, parser_with_data, pooled, with_interval

OBJECTIVES = ("tbpo", "grpo", "gspo")
HELD_OUT = {"Accuracy": "policy", "Cut off": "cut_off", "With an error span": "degenerate"}


def study(args: argparse.Namespace) -> str:
    ledger = Ledger(args.out / "trials.json", args.workers)
    shared = {name: getattr(args, name) for name in ("model", "data", "eval_data", "max_new_tokens", "lr")}
    shared |= {"quant": "w4a8", "calibration_tokens": 0, "prompts_per_step": 4, "updates_per_rollout": 4}
    shared |= {"temperature": 0.7, "eval_limit": args.rows}
    start = Trial(shared, steps=0, rows=args.rows)
    trials = [
        Trial(shared | {"objective": objective, "seed": seed}, args.steps, args.rows)
        for seed in range(args.seeds)
        for objective in OBJECTIVES
    ]
    ledger.complete([*trials, start])
    runs = {
        objective: [ledger.outcome(each) for each in trials if each.flags["objective"] == objective]
        for objective in OBJECTIVES
    }
    arms = [
        {"Objective": objective.upper()}
        | {label: with_interval(accuracies(each, key)) for label, key in HELD_OUT.items()}
        | {
            "Mean length": f"{fmean(pooled(each, 'tokens')):.0f}",
            "Error tokens in training": f"{fmean(pooled(each, 'error_token_rate')):.1%}",
            "Their share of the gradient": f"{fmean(pooled(each, 'error_gradient_share') or [0]):.1%}",
            "Masked": f"{sum(fmean(pooled(each, f'masked_{side}') or [0]) for side in ('low', 'high')):.0%}",
        }
        for objective, each in runs.items()
    ]
    untrained = ledger.outcome(start)
    before = {label: f"{100 * fmean(untrained[key]):.1f}" for label, key in HELD_OUT.items()}
    before |= {"Objective": "Before training", "Mean length": f"{fmean(untrained['tokens']):.0f}"}
    contrasts = [
        {"Difference, paired by seed": f"TBPO − {other.upper()}"}
        | {
            label: with_interval(accuracies(runs["tbpo"], key) - accuracies(runs[other], key), "+")
            for label, key in HELD_OUT.items()
        }
        for other in OBJECTIVES[1:]
    ]
    return f"{markdown.table([dict.fromkeys(arms[0], '') | before, *arms])}\n\n{markdown.table(contrasts)}"


def main(argv: list[str] | None = None) -> int:
    parser = parser_with_data(__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--out", type=Path, default=Path("runs/tbpo"), help="holds the trials")
    add("--max-new-tokens", type=int, default=320, help="the most in a response")
    add("--lr", type=float, default=1e-5, help="of every arm")
    add("--seeds", type=int, default=3, choices=range(2, 100), metavar="N", help="for each arm; 2 or more")
    add("--steps", type=int, default=12, help="of each run")
    add("--rows", type=int, default=128, help="held-out problems to evaluate on")
    add("--workers", type=int, default=2, help="runs at once, each on one thread and about 4 GB")
    return conduct(study, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
