"""`distill` against `rl`, for the same wall time, side by side on one thread each.

The time is that of the steps. Each arm's responses are saved, so the same command resumes.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import posttrain
from benchmarks import markdown
from benchmarks.trials import conduct, one_thread_each
from posttrain.core.statistics import paired_interval
from posttrain.runs.output import StepLog
from posttrain.tables import read_rows

START = "Before training"


def run_arm(arm: str, args: argparse.Namespace) -> tuple[list[dict], list[dict]]:
    """Returns the arm's steps and its held-out responses."""
    out, responses = args.out / arm, args.out / f"{arm}.jsonl"
    metrics, length = StepLog(out / "metrics.jsonl"), {"max_new_tokens": args.max_new_tokens}

    def out_of_time(_: object = None) -> bool:
        return sum(line["seconds"] for line in metrics) >= 60 * args.minutes

    if arm != START and not out_of_time():
        own = {
            "rl": {"prompts_per_step": 4, "lr": args.rl_lr},
            "distill": {"teacher": args.teacher, "lr": args.distill_lr, "warmup_steps": 0},
        }[arm]
        shared = {"quant": "w8a16", "temperature": 0.7, "schedule": "constant", "memory_gb": args.memory_gb}
        train = getattr(posttrain, arm)
        train(
            model=args.model,
            data=args.data,
            out=out,
            steps=10_000,
            on_step=out_of_time,
            **own | shared | length,
        )
    if not responses.exists():
        model = args.model if arm == START else out
        posttrain.eval(
            model=model, data=args.eval_data, quant="w8a16", temperature=0, responses=responses, **length
        )
    return metrics.read(), [dict(row.values) for row in read_rows(responses)]


def study(args: argparse.Namespace) -> str:
    with one_thread_each(2) as pool:
        running = {arm: pool.submit(run_arm, arm, args) for arm in ("rl", "distill", START)}
        results = {arm: running[arm].result() for arm in (START, "rl", "distill")}
    correct = {arm: [each["correct"] for each in responses] for arm, (_, responses) in results.items()}

    def lead(arm: str, other: str) -> str:
        low, high = paired_interval(correct[other], correct[arm])
        change = fmean(correct[arm]) - fmean(correct[other])
        return f"{100 * change:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"

    rows = [
        {
            "Arm": arm if arm == START else f"`{arm}`",
            "Steps": str(len(steps)),
            "Accuracy": f"{fmean(correct[arm]):.1%}",
            "Gain, paired by problem": "" if arm == START else lead(arm, START),
            "Cut off": str(sum(each["finish_reason"] == "length" for each in responses)),
            "Mean length": f"{fmean(each['tokens'] for each in responses):.0f}",
        }
        for arm, (steps, responses) in results.items()
    ]
    return f"{markdown.table(rows)}\n\n`distill` less `rl`: {lead('distill', 'rl')}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--data", required=True, default=argparse.SUPPRESS, help="training problems, such as SVAMP's")
    add("--eval-data", required=True, default=argparse.SUPPRESS, help="held-out problems")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the student")
    add("--teacher", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="with the student's tokenizer")
    add("--out", type=Path, default=Path("runs/distillation"), help="holds the runs and the responses")
    add("--minutes", type=float, default=20, help="of training, for each arm")
    add("--max-new-tokens", type=int, default=192, help="the most in a response")
    add("--rl-lr", type=float, default=1e-5, help="RL's learning rate")
    add("--distill-lr", type=float, default=2e-5, help="distillation's")
    add("--memory-gb", type=float, default=11, help="for each arm")
    return conduct(study, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
