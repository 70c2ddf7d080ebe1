"""Measure the figures of docs/scaling.md. Each finished part is saved, so the same command resumes."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.markdown import table
from benchmarks.scaling import published, recovery
from benchmarks.scaling.simulated import SPARSE, WORLDS
from posttrain import UserError
from posttrain.core import durable


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.getLogger("posttrain").setLevel(logging.ERROR)
    args.out.mkdir(parents=True, exist_ok=True)

    def saved(name: str, measure: Callable[[], str]) -> str:
        if not (path := args.out / f"{name}.md").exists():
            durable.write_text(path, measure())
        return path.read_text(encoding="utf-8")

    def coverage() -> str:
        tables = [
            saved(f"{law}-{args.trials}", lambda world=world: table([recovery.coverage(world, args.trials)]))
            for law, world in (WORLDS | SPARSE).items()
        ]
        return "\n".join([tables[0], *(each.splitlines()[-1] for each in tables[1:])])

    parts: dict[str, Callable[[], str]] = {}
    if args.data:
        parts = {
            "rl-constants": lambda: published.rl_constants(args.data),
            "forecast-72b": lambda: published.forecast_72b(args.data),
            "backtests": lambda: published.backtests(args.data),
            "late-steps": lambda: published.late_steps_of_runs(args.data, args.runs),
            "loss-to-score": lambda: published.loss_to_score(args.data),
            "open-models": lambda: recovery.open_models(args.data, trials=20),
        }
    if args.chinchilla:
        parts["chinchilla"] = lambda: published.epoch_refit(args.chinchilla)
    parts["speed"] = recovery.speed
    try:
        for name, measure in parts.items():
            print(f"## {name}\n\n{saved(name, measure)}\n", flush=True)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    if args.trials:
        print(f"## coverage, {args.trials} trials\n\n{coverage()}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="the folder of public tables; without it, only simulations run")
    add("--chinchilla", type=Path, help="Epoch AI's svg_extracted_data.csv")
    add("--runs", type=Path, nargs="+", default=[], help="run folders, to forecast from their first 40%%")
    add("--trials", type=int, default=200, help="simulated data sets for each law (default: 200)")
    add("--out", type=Path, default=Path("runs/scaling"), help="holds the finished parts")
    return parser


if __name__ == "__main__":
    sys.exit(main())
