"""The one training loop, with its logs, evaluations and checkpoints."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol, TypeVar

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.interrupts import deferred_interrupt
from posttrain.learner import Learner
from posttrain.policy import Policy
from posttrain.runs import Checkpoint, RunFolder

logger = logging.getLogger(__name__)

Metrics = dict[str, Any]

SECONDS_BETWEEN_CHECKPOINTS = 600
# A data file may move, as its contents are fingerprinted. Less memory changes only the order of sums.
MAY_CHANGE = (
    "steps",
    "eval_every",
    "checkpoint_every",
    "data",
    "eval_data",
    "image_folder",
    "device",
    "trust_remote_code",
    "memory_gb",
    "micro_batch_tokens",
)


class Logged(Protocol):
    def logged(self) -> Mapping[str, Any]: ...


class Trainer(Protocol):
    policy: Policy
    learner: Learner

    @property
    def steps_done(self) -> int: ...

    def step(self) -> tuple[Metrics, Sequence[Logged]]:
        """A line of metrics.jsonl, and the lines of samples.jsonl."""

    def totals(self) -> Metrics: ...

    def evaluate(self) -> Metrics: ...

    def state(self) -> dict[str, Any]:
        """With the learner's tensors, all that resuming needs."""

    def restore(self, checkpoint: Checkpoint) -> None: ...


@dataclass(frozen=True)
class Course:
    steps: int
    evaluated: Collection[int]
    """The steps after which to evaluate; 0 is the start."""
    checkpoint_every: int | None
    status: Callable[[Metrics], str]
    warnings: Callable[[Sequence[Metrics]], Mapping[str, str]]
    """By kind, from the steps so far. Each kind is given once."""


def evaluated_steps(steps: int, every: int | None) -> set[int]:
    return {*range(0, steps, every or steps), steps}


T = TypeVar("T", bound=Trainer)


def train(run: RunFolder, course: Course, load: Callable[[], T]) -> T:
    """Start or resume, and end with the model saved."""
    checkpoint = run.resume()
    if checkpoint and checkpoint.step > course.steps:
        raise UserError(
            f"{run.path} is already at step {checkpoint.step}. Raise --steps, or use another --out."
        )
    trainer = load()
    if checkpoint:
        trainer.restore(checkpoint)
        logger.info("Resuming after step %d.", checkpoint.step)
    elif 0 in course.evaluated:
        run.record({"step": 0} | trainer.totals() | _evaluate(trainer))
    with deferred_interrupt() as interrupt:
        _take_steps(trainer, run, course, lambda: interrupt.requested)
        with progress.task("Saving the model"), run.replacing_model() as folder:
            trainer.policy.save(folder)
    if trainer.steps_done < course.steps:
        raise KeyboardInterrupt(
            f"Saved step {trainer.steps_done} in {run.path}. Run the same command to resume."
        )
    return trainer


def _take_steps(trainer: Trainer, run: RunFolder, course: Course, interrupted: Callable[[], bool]) -> None:
    history, warned = [line for line in run.metrics() if line["step"]], set[str]()
    saved_at, ending = monotonic(), trainer.steps_done == course.steps
    with progress.task("Training", total=course.steps, done=trainer.steps_done) as task:
        while not ending:
            metrics, samples = trainer.step()
            step, every = trainer.steps_done, course.checkpoint_every
            if step in course.evaluated:
                metrics |= _evaluate(trainer)
            run.record(metrics, [sample.logged() for sample in samples])
            history.append(metrics)
            task.advance(status=course.status(metrics))
            for kind, warning in course.warnings(history).items():
                if kind not in warned:
                    warned.add(kind)
                    logger.warning(warning)
            ending = step == course.steps or interrupted()
            if ending or (
                step % every == 0 if every else monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            ):
                run.save_checkpoint(step, trainer.learner.state(), trainer.state())
                saved_at = monotonic()


def _evaluate(trainer: Trainer) -> Metrics:
    with progress.task("Evaluating"):
        metrics = trainer.evaluate()
    formats = {"eval_loss": "loss at step {}: {:.4f}", "eval_accuracy": "accuracy at step {}: {:.1%}"}
    for name in formats.keys() & metrics.keys():
        logger.info("Held-out %s", formats[name].format(trainer.steps_done, metrics[name]))
    return metrics
