"""The arms of the study, and one training run of one arm."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import torch

from posttrain.core import durable, strict_json
from posttrain.evaluation.samples import draw_samples
from posttrain.quant import FULL_PRECISION, Scheme
from posttrain.train.rl import RLTrainer
from posttrain.train.settings import RLSettings

log = logging.getLogger("benchmarks.alignment")

FORMAT = 1
# Each is a set of flags for `posttrain rl`.
ARMS: dict[str, dict[str, str]] = {
    "Full precision, GRPO": {"quant": "none", "objective": "grpo"},
    "Unaligned, GRPO": {"align": "off", "objective": "grpo", "correction": "none"},
    "Unaligned, truncated IS": {"align": "off", "objective": "grpo", "correction": "truncated"},
    "Aligned, GRPO": {"objective": "grpo"},
    "Aligned, TBPO": {"objective": "tbpo"},
}
_LOGGED = ("reward", "seconds", "mismatch_max", "mismatch_kl", "masked_low", "masked_high", "band_noise")


@dataclass(frozen=True)
class Trial:
    flags: dict[str, Any]
    steps: int
    rows: int
    pilot: bool = False
    """A pilot is judged on training problems that it never drew, so the test split chooses nothing."""


class Ledger:
    """Finished trials, saved after each, so that the study resumes."""

    def __init__(self, path: Path, workers: int) -> None:
        self._path, self._workers = path, workers
        self._saved = json.loads(path.read_text())["trials"] if path.exists() else []

    def outcome(self, trial: Trial) -> dict[str, Any] | None:
        return next((entry["outcome"] for entry in self._saved if entry["trial"] == vars(trial)), None)

    def complete(self, trials: Sequence[Trial]) -> None:
        """Run those that are not saved yet, each on one thread: small products do not split well."""
        with ProcessPoolExecutor(self._workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            running = {pool.submit(_run, each): each for each in trials if self.outcome(each) is None}
            for finished in as_completed(running):
                trial, outcome = running[finished], finished.result()
                log.info("%s, %d steps: %.1f%%", trial.flags, trial.steps, 100 * fmean(outcome["policy"]))
                self._saved.append({"trial": vars(trial), "outcome": outcome})
                durable.write_text(self._path, strict_json.dumps({"format": FORMAT, "trials": self._saved}))


def _run(trial: Trial) -> dict[str, Any]:
    given = RLSettings(**trial.flags, dry_run=True)  # no run folder
    trainer = RLTrainer(given)
    trainer.prepare()
    trainer.load()
    settings = trainer.settings
    history = []
    for _ in range(trial.steps):
        start = process_time()  # on one thread, this is the wall time of an idle machine
        history.append(trainer.step()[0] | {"seconds": process_time() - start})
    assert trainer.held_out
    unseen = trainer.order.take(trainer.prompts_seen, trial.rows)
    problems = unseen if trial.pilot else trainer.held_out.problems[: trial.rows]

    def correct(scheme: Scheme) -> list[int]:
        trainer.policy.sampler.scheme = scheme
        greedy = replace(trainer.task.sampling(1), temperature=0)
        return [int(each.correct) for each in draw_samples(trainer.policy, problems, greedy)]

    policy = correct(trainer.policy.scheme)
    master = None if trial.pilot else policy if settings.quant == "none" else correct(FULL_PRECISION)
    return {"policy": policy, "master": master} | {name: [line[name] for line in history] for name in _LOGGED}
