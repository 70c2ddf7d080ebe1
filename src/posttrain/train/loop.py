"""The one training loop: it steps a trainer, evaluates it, logs, saves checkpoints and stops cleanly."""

import json
import logging
import math
import shutil
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, Literal

import numpy as np

from posttrain.core import progress, strict_json
from posttrain.core.errors import UserError
from posttrain.core.interrupts import Interrupt, deferred_interrupt
from posttrain.distributed import current_group, was_launched
from posttrain.evaluation.scores import describe_held_out
from posttrain.rewards.worker import GaveUp, giving_up_when
from posttrain.runs import Checkpoint
from posttrain.scaling.outlook import held_out_outlook
from posttrain.train.logger import Record, RunLogger
from posttrain.train.summary import Ending
from posttrain.train.trainer import Metrics, Trainer

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 600


def train(trainer: Trainer[Any], run: RunLogger) -> Ending:
    """Starts or resumes the run, and ends with the model saved."""
    latest = run.resume()
    if latest and latest.step > trainer.steps:
        raise UserError(f"{run.path} is already at step {latest.step}. Raise --steps, or use another --out.")
    run.settle_calibration(trainer, is_resuming=latest is not None)
    with progress.task(f"Loading {trainer.settings.model}"):
        trainer.load()
    run.keep_base(trainer)
    run.note_rejected([each for rows in trainer.rows.values() for each in rows.rejected])
    run.note_held_out(trainer.held_out_rows)
    trainer.announce()
    _warn_if_disk_is_short(trainer, run)
    trainer.before_training(latest.state if latest else {}, latest.step if latest else 0)
    if latest:
        run.load_checkpoint(latest, trainer)
        logger.info("Resuming after step %d.", latest.step)
    evaluated = trainer.evaluated_steps()
    with run.tracking(first_step=latest.step + 1 if latest else 0) as record:
        if not latest and 0 in evaluated:
            record({"step": 0} | trainer.totals() | _evaluate(trainer), ())
        with deferred_interrupt(launched=was_launched()) as interrupt:
            loop = _Loop(trainer, run, latest, interrupt)
            loop.take_steps(record, evaluated)
            ending, latest = loop.ending(), loop.checkpoint()
            with progress.task("Saving the model"):
                trainer.after_training(run)
                run.save_model(trainer, latest, out_of_patience=ending.stopped_by == "patience")
    if loop.error:
        raise loop.error
    saved = f"Saved step {trainer.steps_done} in {run.path}."
    if loop.fault:
        raise UserError(f"{loop.fault}\n{saved} Mend the cause, then run the same command to resume.")
    if trainer.steps_done < trainer.steps and not ending.stopped_by:
        raise KeyboardInterrupt(f"{saved} Run the same command to resume.")
    return replace(ending, forecast=current_group().on_rank_zero(lambda: held_out_outlook(run.path)))


@dataclass
class Standing:
    """The run's evaluations, ranked by one figure. It is rebuilt from the log, so no checkpoint holds it."""

    figure: str
    values: dict[int, float] = field(default_factory=dict)
    best: int | None = None
    """The first step that reached the best value."""
    since_best: int = 0
    """The evaluations after that step. One that gave no number counts too."""

    def add(self, line: Metrics) -> None:
        if self.figure not in line:
            return
        step, value = line["step"], line[self.figure]
        if value is not None and math.isfinite(value):
            self.values[step] = value
        if self.beats(step, self.best):
            self.best, self.since_best = step, 0
        else:
            self.since_best += 1

    def beats(self, step: int, other: int | None) -> bool:
        if step not in self.values or other not in self.values:
            return step in self.values
        if self.figure.endswith("loss"):
            return self.values[step] < self.values[other]
        return self.values[step] > self.values[other]


class _Loop:
    def __init__(
        self, trainer: Trainer[Any], run: RunLogger, latest: Checkpoint | None, interrupt: Interrupt
    ) -> None:
        self._trainer, self._run, self._settings = trainer, run, trainer.settings
        self._interrupt, self._latest, self._saved_at = interrupt, latest, monotonic()
        self._standing, logged = Standing(trainer.leading_figure()), run.metrics()
        for line in logged:
            self._standing.add(line)
        self._history = [line for line in logged if line["step"]]
        self._kept = run.best_step() if self._settings.keep_best else None
        """The step of the weights in best/."""
        self._asked_to_stop = False
        self.fault: str | None = None
        """Why the trainer could not go on."""
        self.error: BaseException | None = None
        """What `on_step` raised."""

    def take_steps(self, record: Record, evaluated: set[int]) -> None:
        trainer, history, interrupt, group = self._trainer, self._history, self._interrupt, current_group()
        earlier, warned, every = len(history), set[str](), self._settings.checkpoint_every
        self._keep_if_best()  # This is step 0, or a step that was killed between its checkpoint and best/.
        if self._is_over():
            return
        with progress.task("Training", total=trainer.steps, done=trainer.steps_done) as task:
            while True:
                try:
                    with giving_up_when(lambda: interrupt.requested):
                        metrics, samples = trainer.step()
                except GaveUp:
                    # An interrupt does not wait for slow code of the user's. No weight has changed yet.
                    return
                if trainer.steps_done in evaluated:
                    metrics |= _evaluate(trainer)
                record(metrics, samples)
                history.append(metrics)
                task.advance(status=trainer.status(metrics))
                for kind, warning in trainer.warnings(history).items():
                    if kind not in warned:
                        warned.add(kind)
                        logger.warning(warning)
                self._standing.add(metrics)
                self._keep_if_best()
                self._call_on_step(metrics)

                # Signals and clocks differ between processes, so they must agree on these.
                self.fault = trainer.fault(history[earlier:])
                if self._is_over() or self.fault or self.error or group.any(interrupt.requested):
                    return
                elapsed = monotonic() - self._saved_at
                is_overdue = not every and group.any(elapsed > SECONDS_BETWEEN_CHECKPOINTS)
                if is_overdue or (every and trainer.steps_done % every == 0):
                    self.checkpoint()

    def checkpoint(self) -> Checkpoint:
        """Returns the checkpoint of the present step, which it saves if there is none yet."""
        if not self._latest or self._latest.step != self._trainer.steps_done:
            self._latest, self._saved_at = self._run.save_checkpoint(self._trainer), monotonic()
        return self._latest

    def ending(self) -> Ending:
        if not (self._settings.keep_best or self._settings.patience):
            return Ending(stopped_by=self._stopped_by())
        best = self._kept if self._settings.keep_best else self._standing.best
        if best != self._standing.best:
            logger.warning(
                f"Step {self._standing.best} had the best evaluation, but its weights are gone. "
                "--keep-best chooses among the later steps."
            )
        return Ending(
            stopped_by=self._stopped_by(),
            best_step=best,
            best_figure=self._standing.figure,
            best_value=None if best is None else self._standing.values.get(best),
            best_model=None if self._kept is None else str(self._run.best_path),
        )

    def _is_over(self) -> bool:
        return self._trainer.steps_done == self._trainer.steps or self._stopped_by() is not None

    def _stopped_by(self) -> Literal["patience", "on_step"] | None:
        if self._trainer.steps_done == self._trainer.steps or self.fault:
            return None
        if self._settings.patience and self._standing.since_best >= self._settings.patience:
            return "patience"
        return "on_step" if self._asked_to_stop else None

    def _keep_if_best(self) -> None:
        """The checkpoint comes first, so that a resumed run never goes back behind the step in best/."""
        if self._settings.keep_best and self._standing.beats(self._trainer.steps_done, self._kept):
            with progress.task("Saving the best model"):
                self._run.save_best(self._trainer, self.checkpoint())
            self._kept = self._trainer.steps_done

    def _call_on_step(self, metrics: Metrics) -> None:
        """Every process waits for the answer, since rank 0 may be the only one that was given a function."""

        def call() -> tuple[bool, str | None]:
            if self._settings.on_step is None:
                return False, None
            try:
                answer = self._settings.on_step(json.loads(strict_json.dumps(metrics)))
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and self._interrupt.requested:
                    raise  # A second Ctrl-C stops at once.
                self.error = error
                return False, repr(error)
            # Any other value is ignored, such as the count that a lambda's `file.write` returns.
            return answer is True or answer is np.True_, None

        self._asked_to_stop, failure = current_group().on_rank_zero(call)
        if failure and not self.error:
            self.error = RuntimeError(f"on_step raised {failure} in process 0.")


def _warn_if_disk_is_short(trainer: Trainer[Any], run: RunLogger) -> None:
    """Otherwise a run would find out only when it saves, after all its work."""
    weights = sum(each.numel() for each in trainer.policy.parameters())
    needed = weights * (4 + 4 + trainer.settings.moment_bytes)
    if needed > (free := current_group().on_rank_zero(lambda: shutil.disk_usage(run.path).free)):
        logger.warning(
            f"A checkpoint and the model will take {needed / 1e9:.1f} GB in {run.path}, and only "
            f"{free / 1e9:.1f} GB is free there."
        )


def _evaluate(trainer: Trainer[Any]) -> Metrics:
    with progress.task("Evaluating"):
        metrics = trainer.evaluate()
    for line in describe_held_out(trainer.steps_done, metrics):
        logger.info("%s", line)
    return metrics
