"""A fine-tuning job, taken through the training loop."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from posttrain.core import limits, progress
from posttrain.core.errors import UserError
from posttrain.core.text import counted
from posttrain.finetune.dry_run import SFTDryRunResult, dry_run
from posttrain.finetune.inputs import Inputs
from posttrain.finetune.job import Job
from posttrain.finetune.result import SFTResult
from posttrain.finetune.trainer import Trainer
from posttrain.train.settings import SFTSettings
from posttrain.training import loop, memory
from posttrain.training.journal import Journal, Metrics

logger = logging.getLogger(__name__)

_MAY_CHANGE = (*loop.MAY_CHANGE, "epochs", "benchmark", "eval_points", "gradient_checkpointing")


def run(given: SFTSettings, inputs: Inputs) -> SFTResult | SFTDryRunResult:
    with tempfile.TemporaryDirectory() as scratch:
        job = Job.of(
            given.model_copy(update={"out": None}) if given.dry_run else given, inputs, Path(scratch)
        )
        settings, steps = job.settings, job.schedule.steps
        _require_within_limits(steps, settings)
        if settings.out is None:
            return dry_run(job, len(job.train.rows))
        evaluated = (
            loop.evaluated_steps(steps, settings.eval_every) if job.held_out or job.benchmarks else set()
        )
        evaluated |= job.schedule.log_spaced_steps(settings.eval_points) if settings.eval_points else set()
        evaluated -= set() if settings.eval_before else {0}
        course = loop.Course(steps, evaluated, settings.checkpoint_every, _status, _warnings)
        with Journal.open(
            settings.out, settings, job.fingerprints, _MAY_CHANGE, "sft", job.first_release_fingerprints
        ) as folder:
            loop.train(folder, course, lambda: _load(job, folder))
            return SFTResult.of(folder, len(job.train.rows), len(job.train.rejected))


def _require_within_limits(steps: int, settings: SFTSettings) -> None:
    """With --epochs, the steps are known only once the rows have been counted."""
    most = {
        "a run": limits.MAX_STEPS,
        "a run with --eval-points": settings.eval_points and limits.MAX_STEPS_WITH_EVAL_POINTS,
        "a run with this --eval-every": settings.eval_every and settings.eval_every * limits.MAX_EVALUATIONS,
    }
    for kind, limit in most.items():
        if limit and steps > limit:
            raise UserError(
                f"This is {steps:,} steps, and {kind} has at most {limit:,}. "
                f"Lower {'--steps' if settings.steps else '--epochs'}."
            )


def _load(job: Job, folder: Journal) -> Trainer:
    with progress.task(f"Loading {job.settings.model}"):
        trainer = Trainer(job)
    trainer.policy.sampler.cache_slots = job.plan.cache_slots
    parts = (job.train, job.held_out, *(task for task, _ in job.benchmarks.values()))
    folder.note_rejected([each for part in parts if part for each in part.rejected])
    trained = sum(each.numel() for each in trainer.policy.parameters())
    logger.info(
        f"Training {trained / 1e6:,.1f}M of {trainer.policy.network.size / 1e6:,.1f}M parameters on "
        f"{counted(len(job.train.rows), 'row')}, in "
        f"{'plain text' if job.template.is_plain else 'the chat template'}, "
        f"{'with gradient checkpointing, ' if job.plan.gradient_checkpointing else ''}"
        f"in at most about {memory.described(job.plan.expected_bytes)}."
    )
    return trainer


def _status(metrics: Metrics) -> str:
    return f"loss {metrics['loss']:.3f}  {metrics['tokens'] / metrics['seconds']:,.0f} tokens/s"


def _warnings(history: Sequence[Metrics]) -> dict[str, str]:
    warning = (
        f"The gradient of step {history[-1]['step']} was not finite, so it was skipped. Try a lower --lr."
    )
    return {"not finite": warning} if history[-1]["skipped_updates"] else {}
