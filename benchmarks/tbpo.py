"""TBPO beside GRPO and GSPO, where it should matter: long responses, plain 4-bit rounding, several updates.

The task is a long story that uses six given words. Nearly every group then has a signal, and a story that
falls into a loop stops gaining words, so error tokens get the negative advantages that TBPO is meant to tame.

Finished runs are saved, so the same command resumes, and a larger --seeds adds to the study.
"""

import argparse
import random
import re
import sys
from pathlib import Path
from statistics import fmean

from benchmarks import markdown
from benchmarks.trials import Ledger, Trial, accuracies, conduct, pooled, study_parser, with_interval
from posttrain.tables import Row
from posttrain.tables.writing import write_rows

OBJECTIVES = ("tbpo", "grpo", "gspo")
HELD_OUT = {"Reward": "policy", "Cut off": "cut_off", "With an error span": "degenerate"}
LONG_ENOUGH = 256
WORDS = """
    anchor apple balloon basket bell bicycle blanket bottle bridge candle castle clock coin compass desert
    eagle engine feather fence flute garden glove hammer harbor honey island jacket kettle ladder lantern
    letter market mirror monkey needle ocean pencil piano pillow pirate rabbit ribbon rocket saddle shovel
    spider storm teacher temple ticket tiger tunnel umbrella violin drum lemon wagon whale window wolf
"""


def story_reward(completions, completion_ids, words, **_):
    """The share of its words that a story uses, less in proportion if it is too short."""
    return [
        fmean(bool(re.search(rf"\b{word}", text[0]["content"].lower())) for word in wanted)
        * min(1, len(ids) / LONG_ENOUGH)
        for text, ids, wanted in zip(completions, completion_ids, words, strict=True)
    ]


def write_prompts(path: Path, count: int) -> str:
    generator = random.Random(path.name)
    rows = [
        {"prompt": f"Write a long story that uses all of these words: {', '.join(words)}.", "words": words}
        for words in (generator.sample(WORDS.split(), 6) for _ in range(count))
    ]
    write_rows([Row(each, path.name) for each in rows], path)
    return str(path)


def study(args: argparse.Namespace) -> str:
    ledger = Ledger(args.out / "trials.json", args.workers)
    shared = {name: getattr(args, name) for name in ("model", "max_new_tokens", "lr")} | {
        "data": write_prompts(args.out / "train.jsonl", 1000),
        "eval_data": write_prompts(args.out / "test.jsonl", args.rows),
        "reward": "benchmarks.tbpo:story_reward",
        "quant": "w4a8",
        "calibration_tokens": 0,
        "prompts_per_step": 2,
        "updates_per_rollout": 4,
        "temperature": 0.8,
    }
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
            "Reward in training": with_interval(accuracies(each, "reward")),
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
    parser = study_parser("tbpo", __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", seeds=3, steps=12, rows=48)
    parser.add_argument("--max-new-tokens", type=int, default=320, help="the most in a response")
    parser.add_argument("--lr", type=float, default=1e-5, help="of every arm")
    return conduct(study, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
