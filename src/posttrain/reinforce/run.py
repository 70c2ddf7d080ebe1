"""An RL job, taken through the training loop."""

import logging
from functools import partial

from posttrain.core import progress
from posttrain.core.words import counted
from posttrain.parallel import current_team
from posttrain.reinforce import health
from posttrain.reinforce.job import Job
from posttrain.reinforce.result import RLResult
from posttrain.reinforce.trainer import Trainer
from posttrain.training import loop, memory
from posttrain.training.journal import Journal, Metrics

logger = logging.getLogger(__name__)


def run_in(out: str, job: Job) -> RLResult:
    settings = job.settings
    evaluated = loop.evaluated_steps(settings.steps, settings.eval_every) if job.held_out else ()
    warnings = partial(health.warnings, window=min(health.WINDOW, settings.steps))
    course = loop.Course(settings.steps, evaluated, settings.checkpoint_every, _status, warnings)
    with Journal.open(out, settings, job.fingerprints, loop.MAY_CHANGE, "rl") as run:
        trainer = loop.train(run, course, lambda: _load(job, run))
        if job.held_out and settings.steps not in trainer.counters.evaluations:
            trainer.evaluate()
        return RLResult.of(run, trainer)


def _load(job: Job, run: Journal) -> Trainer:
    with progress.task(f"Loading {job.settings.model}"):
        trainer = Trainer(job)
    run.note_rejected([each for task in (job.train, job.held_out) if task for each in task.rejected])
    policy = trainer.policy
    logger.info(
        f"{policy.network.size / 1e6:,.1f}M parameters at {policy.quant} on {policy.backend}, "
        f"{counted(len(job.train.items), 'problem')}, at most about {memory.described(job.plan.peak_bytes)}."
    )
    if (processes := current_team().size) > job.settings.prompts_per_step:
        logger.warning("Some of the %d processes will be idle. Raise --prompts-per-step.", processes)
    return trainer


def _status(metrics: Metrics) -> str:
    reward = "none" if metrics["reward"] is None else f"{metrics['reward']:.3f}"
    return (
        f"reward {reward}  accuracy {metrics['accuracy']:.0%}  "
        f"{metrics['completion_tokens'] / metrics['rollout_seconds']:,.0f} tokens/s  mismatch "
        f"{metrics['mismatch_max']:.2g}"
    )
