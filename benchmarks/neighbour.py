"""How much one other busy thread slows sampling and learning, on a machine that is otherwise idle."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import posttrain
from benchmarks.markdown import table

PROMPTS = [f"Tell a story about {n} sheep." for n in range(4)]


def seconds(work: Callable[[], object], has_neighbour: bool) -> float:
    with subprocess.Popen([sys.executable, "-c", f"while {has_neighbour}: pass"]) as neighbour:
        try:
            start = perf_counter()
            work()
            return perf_counter() - start
        finally:
            neighbour.kill()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=32, help="of each of 32 responses")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(argv)
    policy = posttrain.Policy.load(args.model)
    sample = partial(policy.sample, PROMPTS, n=8, max_new_tokens=args.new_tokens, ignore_eos=True)
    learn = partial(policy.backward, sample())
    learn()
    rows = []
    for name, work in {"Sampling": sample, "Learning": learn}.items():
        pairs = [(seconds(work, False), seconds(work, True)) for _ in range(args.repeats)]
        alone, beside = map(median, zip(*pairs, strict=True))
        times = {"Seconds alone": f"{alone:.2f}", "Beside a busy thread": f"{beside:.2f}"}
        rows.append({"Work": name, **times, "Slowdown": f"{beside / alone:.1f}×"})
    print(table(rows))


if __name__ == "__main__":
    main()
