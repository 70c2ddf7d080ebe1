"""Time posttrain and each installed peer in turn, on the same model, prompts, lengths and threads.

Results are saved as they come, and reused while the workload, the machine and the contender's code stay
the same. So a stopped run resumes, and after a change to posttrain only posttrain is measured again.
"""

import argparse
import logging
import math
import sys
from pathlib import Path

from benchmarks.speed import contenders, report, runner
from benchmarks.speed.machine import Machine, this_machine
from benchmarks.speed.workload import VARIANTS, Workload, make_batches, vary
from posttrain.core.errors import UserError
from posttrain.data import load_problems


def main(argv: list[str] | None = None) -> int:
    machine = this_machine()
    args = _parser(machine).parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    runner.log.setLevel(logging.INFO)
    try:
        return _benchmark(args, machine)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. Run it again, without --fresh, to resume.", file=sys.stderr)
        return 130


def _benchmark(args: argparse.Namespace, machine: Machine) -> int:
    chosen = contenders.select(args.contenders)
    problems = _read_problems(args.data)
    standard = Workload(
        args.model, args.threads, args.prompts, args.samples, args.new_tokens, args.temperature
    )
    workloads = {variant: vary(standard, variant) for variant in args.variants}
    tokenizer = _load_tokenizer(args.model)
    batches = {
        name: make_batches(problems, tokenizer, each, args.repeats) for name, each in workloads.items()
    }
    args.out.mkdir(parents=True, exist_ok=True)

    variants = {}
    for variant, workload in workloads.items():
        runner.log.info("Variant: %s", variant)
        outcomes = [
            runner.run(each, workload, batches[variant], machine, args.out, args.fresh) for each in chosen
        ]
        variants[variant] = workload, outcomes
    text = report.render(machine, variants)
    (args.out / "report.md").write_text(text, encoding="utf-8")
    print(text, end="")
    return int(any(outcome.failed for _, outcomes in variants.values() for outcome in outcomes))


def _read_problems(source: str) -> list[tuple[str, str]]:
    pairs = []
    for problem in load_problems(source, split="train").problems:
        if not isinstance(problem.prompt, str):
            raise UserError(f"{problem.where} holds a conversation. Give --data with plain questions.")
        pairs.append((problem.prompt, str(problem.answer)))
    return pairs


def _load_tokenizer(model: str) -> object:
    from transformers import AutoTokenizer  # slow to import, and --help does not need it

    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load --model {model}: {error}") from error


def _parser(machine: Machine) -> argparse.ArgumentParser:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    def temperature(text: str) -> float:
        if not 0 < float(text) < math.inf:
            raise ValueError(text)
        return float(text)

    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        epilog="Contenders: " + ", ".join(contender.name for contender in contenders.CONTENDERS),
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--data", required=True, default=argparse.SUPPRESS, help="questions and answers, such as SVAMP's")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hub id or a folder")
    add("--out", type=Path, default=Path("runs/speed"), help="holds results.jsonl, report.md and logs")
    add("--contenders", nargs="+", default=["*"], metavar="PATTERN", help="such as 'step/*' or '*/w8a16'")
    add("--variants", nargs="+", default=["standard"], choices=VARIANTS, help="changes to the workload")
    add("--repeats", type=count, default=3, help="consecutive batches, each with its own prompts")
    add("--fresh", action="store_true", help="measure again even where saved results still hold")
    add("--threads", type=count, default=machine.cores, help="for every contender")
    add("--prompts", type=count, default=Workload.prompts, help="in a batch")
    add("--samples", type=count, default=Workload.samples, help="of each prompt")
    add("--new-tokens", type=count, default=Workload.new_tokens, help="the most in a response")
    add("--temperature", type=temperature, default=Workload.temperature, help="with no top-k or top-p")
    return parser


if __name__ == "__main__":
    sys.exit(main())
