"""The one training loop: it steps a trainer, evaluates it, logs, saves checkpoints and stops cleanly."""

import logging
from time import monotonic
from typing import Any

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.interrupts import Interrupt, deferred_interrupt
from posttrain.distributed import current_group, was_launched
from posttrain.evaluation.scores import describe_held_out
from posttrain.rewards.worker import GaveUp, giving_up_when
from posttrain.runs import Checkpoint
from posttrain.train.logger import Record, RunLogger
from posttrain.train.trainer import Metrics, Trainer

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 600


def train(trainer: Trainer[Any], run: RunLogger) -> None:
    """Starts or resumes the run, and ends with the model saved."""
    latest, fault = run.resume(), None
    if latest and latest.step > trainer.steps:
        raise UserError(f"{run.path} is already at step {latest.step}. Raise --steps, or use another --out.")
    with progress.task(f"Loading {trainer.settings.model}"):
        trainer.load()
    run.keep_base(trainer)
    run.note_rejected([each for rows in trainer.rows.values() for each in rows.rejected])
    trainer.announce()
    if latest:
        run.load_checkpoint(latest, trainer)
        logger.info("Resuming after step %d.", latest.step)
    evaluated = trainer.evaluated_steps()
    with run.tracking(first_step=latest.step + 1 if latest else 0) as record:
        if not latest and 0 in evaluated:
            record({"step": 0} | trainer.totals() | _evaluate(trainer), ())
        with deferred_interrupt(launched=was_launched()) as interrupt:
            if not latest or latest.step < trainer.steps:
                latest, fault = _take_steps(trainer, run, record, evaluated, interrupt)
            with progress.task("Saving the model"):
                run.save_model(trainer, latest)
    saved = f"Saved step {trainer.steps_done} in {run.path}."
    if fault:
        raise UserError(f"{fault}\n{saved} Mend the cause, then run the same command to resume.")
    if trainer.steps_done < trainer.steps:
        raise KeyboardInterrupt(f"{saved} Run the same command to resume.")


def _take_steps(
    trainer: Trainer[Any], run: RunLogger, record: Record, evaluated: set[int], interrupt: Interrupt
) -> tuple[Checkpoint, str | None]:
    """Returns the last checkpoint, and the fault that ended the steps, if one did."""
    history, warned = [line for line in run.metrics() if line["step"]], set[str]()
    earlier = len(history)
    group, saved_at, every = current_group(), monotonic(), trainer.settings.checkpoint_every
    with progress.task("Training", total=trainer.steps, done=trainer.steps_done) as task:
        while True:
            try:
                with giving_up_when(lambda: interrupt.requested):
                    metrics, samples = trainer.step()
            except GaveUp:
                # An interrupt does not wait for slow code of the user's. No weight has changed yet.
                return run.save_checkpoint(trainer), None
            if trainer.steps_done in evaluated:
                metrics |= _evaluate(trainer)
            record(metrics, samples)
            history.append(metrics)
            task.advance(status=trainer.status(metrics))
            for kind, warning in trainer.warnings(history).items():
                if kind not in warned:
                    warned.add(kind)
                    logger.warning(warning)

            # Signals and clocks differ between processes, so they must agree on these.
            fault = trainer.fault(history[earlier:])
            if trainer.steps_done == trainer.steps or fault or group.any(interrupt.requested):
                return run.save_checkpoint(trainer), fault
            is_overdue = not every and group.any(monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS)
            if is_overdue or (every and trainer.steps_done % every == 0):
                run.save_checkpoint(trainer)
                saved_at = monotonic()


def _evaluate(trainer: Trainer[Any]) -> Metrics:
    with progress.task("Evaluating"):
        metrics = trainer.evaluate()
    for line in describe_held_out(trainer.steps_done, metrics):
        logger.info("%s", line)
    return metrics
