"""The one training loop, with its logs, evaluations and checkpoints."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol, TypeVar

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.interrupts import Interrupt, deferred_interrupt
from posttrain.distributed import current_group, was_launched
from posttrain.learner import Learner
from posttrain.policy import Policy
from posttrain.rewards.worker import GaveUp, giving_up_when
from posttrain.runs import Checkpoint
from posttrain.training.journal import Journal, Logged, Metrics, Record

logger = logging.getLogger(__name__)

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
    "shard",
    "log_to",
    "check_rows",
    "template_date",
)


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

    def restore(self, checkpoint: Checkpoint) -> None:
        """From its `state`."""


@dataclass(frozen=True)
class Course:
    steps: int
    evaluated: Collection[int]
    """The steps after which to evaluate; 0 is the start."""
    checkpoint_every: int | None
    status: Callable[[Metrics], str]
    warnings: Callable[[Sequence[Metrics]], Mapping[str, str]]
    """By kind, from the steps so far. Each kind is given once."""
    fault: Callable[[Any, Sequence[Metrics]], str | None] = lambda trainer, steps: None
    """Why the run cannot go on, from the trainer and the steps since it was started or resumed."""
    held_out: Callable[[Metrics], str | None] = lambda metrics: None
    """An evaluation in words, if they are not simply its loss and accuracy."""


def evaluated_steps(steps: int, every: int | None) -> set[int]:
    return {*range(0, steps, every or steps), steps}


T = TypeVar("T", bound=Trainer)


def train(journal: Journal, course: Course, load: Callable[[], T]) -> T:
    """Start or resume, and end with the model saved."""
    latest, fault = journal.resume(), None
    if latest and latest.step > course.steps:
        raise UserError(
            f"{journal.path} is already at step {latest.step}. Raise --steps, or use another --out."
        )
    trainer = load()
    if latest:
        journal.load_checkpoint(latest, trainer.learner)
        trainer.restore(latest)
        logger.info("Resuming after step %d.", latest.step)
    with journal.tracking(first_step=latest.step + 1 if latest else 0) as record:
        if not latest and 0 in course.evaluated:
            record({"step": 0} | trainer.totals() | _evaluate(trainer, course), ())
        with deferred_interrupt(launched=was_launched()) as interrupt:
            if not latest or latest.step < course.steps:
                latest, fault = _take_steps(trainer, journal, record, course, interrupt)
            with progress.task("Saving the model"):
                journal.save_model(trainer.policy, trainer.learner, latest)
    if fault:
        raise UserError(
            f"{fault}\nSaved step {trainer.steps_done} in {journal.path}. Mend the cause, then run the same "
            "command to resume."
        )
    if trainer.steps_done < course.steps:
        raise KeyboardInterrupt(
            f"Saved step {trainer.steps_done} in {journal.path}. Run the same command to resume."
        )
    return trainer


def _take_steps(
    trainer: Trainer, journal: Journal, record: Record, course: Course, interrupt: Interrupt
) -> tuple[Checkpoint, str | None]:
    """Returns the last checkpoint, and the fault that ended the steps, if one did."""
    history, warned = [line for line in journal.metrics() if line["step"]], set[str]()
    earlier = len(history)
    group, saved_at, every = current_group(), monotonic(), course.checkpoint_every
    with progress.task("Training", total=course.steps, done=trainer.steps_done) as task:
        while True:
            try:
                with giving_up_when(lambda: interrupt.requested):
                    metrics, samples = trainer.step()
            except (
                GaveUp
            ):  # An interrupt does not wait for slow code of the user's. No weight has changed yet.
                return journal.save_checkpoint(trainer.steps_done, trainer.learner, trainer.state()), None
            if (step := trainer.steps_done) in course.evaluated:
                metrics |= _evaluate(trainer, course)
            record(metrics, samples)
            history.append(metrics)
            task.advance(status=course.status(metrics))
            for kind, warning in course.warnings(history).items():
                if kind not in warned:
                    warned.add(kind)
                    logger.warning(warning)
            fault = course.fault(trainer, history[earlier:])
            # Signals and clocks differ between processes, so they must agree.
            ending = step == course.steps or fault is not None or group.any(interrupt.requested)
            due = (
                step % every == 0
                if every
                else group.any(monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS)
            )
            if ending or due:
                saved = journal.save_checkpoint(step, trainer.learner, trainer.state())
                saved_at = monotonic()
                if ending:
                    return saved, fault


def _evaluate(trainer: Trainer, course: Course) -> Metrics:
    with progress.task("Evaluating"):
        metrics = trainer.evaluate()
    if words := course.held_out({"step": trainer.steps_done} | metrics):
        logger.info("%s", words)
        return metrics
    formats = {"eval_loss": "loss at step {}: {:.4f}", "eval_accuracy": "accuracy at step {}: {:.1%}"}
    for name in filter(metrics.__contains__, formats):
        logger.info("Held-out %s", formats[name].format(trainer.steps_done, metrics[name]))
    return metrics
