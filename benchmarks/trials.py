"""The short RL runs that the studies are made of, and the ledger that lets a study resume."""

import json
import logging
import sys
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import numpy as np
import torch

from posttrain import UserError
from posttrain.core import durable, strict_json
from posttrain.core.statistics import mean_estimate
from posttrain.evaluation.samples import Sample, draw_samples
from posttrain.model.calibration import CALIBRATION, Calibration
from posttrain.quant import FULL_PRECISION, Scheme
from posttrain.train.rl import RLTrainer
from posttrain.train.settings import RLSettings

log = logging.getLogger("benchmarks.trials")

FORMAT = 2
_LOGGED = (
    *("reward", "seconds", "mismatch_max", "mismatch_kl", "masked_low", "masked_high", "band_noise"),
    *("error_token_rate", "error_gradient_share"),
)


@dataclass(frozen=True)
class Trial:
    flags: dict[str, Any]
    steps: int
    rows: int
    pilot: bool = False
    """A pilot is judged on training problems that it never drew, so the test split chooses nothing."""
    masters: bool = False
    """Whether the master weights are evaluated too."""


def one_thread_each(workers: int) -> ProcessPoolExecutor:
    """Runs go side by side, as small products do not split well between threads."""
    return ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,))


class Ledger:
    """Finished trials, saved after each, so that the study resumes."""

    def __init__(self, path: Path, workers: int) -> None:
        self._path, self._workers = path, workers
        stored = json.loads(path.read_text()) if path.exists() else {"format": FORMAT, "trials": []}
        if stored["format"] != FORMAT:
            raise UserError(f"{path} holds trials that were run in another way. Use another --out.")
        self._saved = stored["trials"]

    def outcome(self, trial: Trial) -> dict[str, Any] | None:
        return next((entry["outcome"] for entry in self._saved if entry["trial"] == vars(trial)), None)

    def complete(self, trials: Sequence[Trial]) -> None:
        """Runs those that are not saved yet."""
        with one_thread_each(self._workers) as pool:
            running = {
                pool.submit(_run, each, self._path.parent): each
                for each in trials
                if self.outcome(each) is None
            }
            for finished in as_completed(running):
                trial, outcome = running[finished], finished.result()
                log.info("%s, %d steps: %.1f%%", trial.flags, trial.steps, 100 * fmean(outcome["policy"]))
                self._saved.append({"trial": vars(trial), "outcome": outcome})
                durable.write_text(self._path, strict_json.dumps({"format": FORMAT, "trials": self._saved}))


def _run(trial: Trial, folder: Path) -> dict[str, Any]:
    trainer = RLTrainer(RLSettings(**trial.flags, dry_run=True))  # This makes no run folder.
    trainer.prepare()
    settings = trainer.settings
    if settings.calibration_tokens:
        if not trial.steps:
            trainer.calibrate().write(folder / CALIBRATION)
        trainer.source.calibration = Calibration.read(folder)
        assert trainer.source.calibration, "The trial of no steps comes first, and calibrates for the rest."
    trainer.load()
    history = []
    for _ in range(trial.steps):
        start = process_time()  # On one thread, this is the wall time of an idle machine.
        history.append(trainer.step()[0] | {"seconds": process_time() - start})
    assert trainer.held_out
    unseen = trainer.order.take(trial.rows)
    problems = unseen if trial.pilot else trainer.held_out.problems[: trial.rows]

    def answers(scheme: Scheme) -> list[Sample]:
        trainer.policy.sampler.scheme = scheme
        drawn = draw_samples(trainer.policy, problems, replace(trainer.task.sampling(1), temperature=0))
        trainer.held_out_rewarder.reward_held_out(drawn, 1, trainer.trainer_state())
        return drawn

    policy = answers(trainer.policy.scheme)
    master = answers(FULL_PRECISION) if trial.masters and settings.quant != "none" else policy
    return {
        "policy": [each.reward for each in policy],
        "master": [each.reward for each in master] if trial.masters else None,
        "cut_off": [int(each.cut_off) for each in policy],
        "degenerate": [int(bool(each.error_spans)) for each in policy],
        "tokens": [each.rollout.trained_tokens for each in policy],
    } | {name: [line[name] for line in history] for name in _LOGGED}


def accuracies(runs: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """Returns each run's mean of `key`, in percent."""
    return 100 * np.mean([run[key] for run in runs], axis=1)


def pooled(runs: Sequence[dict[str, Any]], name: str) -> list[float]:
    return [value for run in runs for value in run[name] if value is not None]


def with_interval(values: np.ndarray, sign: str = "") -> str:
    """The seed is the independent unit, so the interval is Student's over seeds."""
    mean = mean_estimate(values)
    return f"{mean.value:{sign}.1f} ± {mean.interval[1] - mean.value:.1f}"


def study_parser(
    name: str, description: str | None, model: str, seeds: int = 5, steps: int = 24, rows: int = 300
) -> ArgumentParser:
    """Returns a parser of the flags that every study has."""
    parser = ArgumentParser(
        f"python -m benchmarks.{name}", description=description, formatter_class=ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=model, help="a Hub id or a folder")
    add("--out", type=Path, default=Path("runs", name), help="holds the trials and what is made of them")
    add("--seeds", type=int, default=seeds, choices=range(2, 100), metavar="N", help="of each arm, 2 or more")
    add("--steps", type=int, default=steps, help="of each run")
    add("--rows", type=int, default=rows, help="held-out rows to evaluate on")
    add("--workers", type=int, default=2, help="runs at once, each on one thread and about 4 GB")
    return parser


def conduct(study: Callable[[Namespace], str], args: Namespace) -> int:
    """Prints the study's report, or what stopped it, and returns the exit status."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    log.setLevel(logging.INFO)
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        print(study(args))
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    return 0
