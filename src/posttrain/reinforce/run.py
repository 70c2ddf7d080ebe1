"""An RL job, taken through the training loop."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from posttrain.core import progress
from posttrain.core.files import expanded
from posttrain.core.statistics import shown_reward
from posttrain.core.text import counted
from posttrain.distributed import current_group
from posttrain.reinforce import health
from posttrain.reinforce.evaluation import RewardChange
from posttrain.reinforce.job import Job
from posttrain.reinforce.result import RLResult
from posttrain.reinforce.trainer import Trainer
from posttrain.runs import RunFolder
from posttrain.runs.output import StepLog
from posttrain.training import loop, memory
from posttrain.training.journal import Journal, Metrics
from posttrain.training.upgrade import first_release_digests

logger = logging.getLogger(__name__)

MOST_STEPS_WITHOUT_REWARD = 3


def run_in(out: str, job: Job) -> RLResult:
    settings = job.settings
    evaluated = loop.evaluated_steps(settings.steps, settings.eval_every) if job.held_out else ()
    warnings = partial(health.warnings, window=min(health.WINDOW, settings.steps))
    course = loop.Course(
        settings.steps, evaluated, settings.checkpoint_every, _status, warnings, _fault, _held_out
    )
    open_run = partial(
        Journal.open,
        out,
        settings,
        may_change=loop.MAY_CHANGE,
        command="rl",
        released=partial(_released, job),
    )
    with ExitStack() as stack:
        if job.reward:
            stack.callback(job.reward.close)
            if failed := current_group().on_rank_zero(lambda: _failed_reward(out, job)):
                # Opened as the run that it was, so that all else is seen to be the same.
                with open_run(job.fingerprints | {"--reward": failed}) as run:
                    run.folder.do(lambda folder: _accept_mended_reward(folder, job))
        run = stack.enter_context(open_run(job.fingerprints))
        trainer = loop.train(run, course, lambda: _load(job, run))
        if job.held_out and settings.steps not in trainer.counters.evaluations:
            trainer.evaluate()
        return RLResult.of(run, trainer)


def _released(job: Job, stored: Mapping[str, str]) -> dict[str, str]:
    """The job's fingerprints, as version 0.1.0 took them."""
    tasks = {"--data": job.train, "--eval-data": job.held_out}
    datasets = {name: task.rows.dataset for name, task in tasks.items() if task}
    reward = {"--reward": job.reward.released_digest or job.reward.digest} if job.reward else {}
    return first_release_digests(stored, datasets, job.train.template, job.settings.model_dump()) | reward


def _failed_reward(out: str, job: Job) -> str | None:
    """The stored digest of a reward that gave nothing at the run's last step, and has been edited since."""
    stored = RunFolder.stored_manifest(out)
    if not stored or stored.command != "rl" or stored.fingerprint_version == 1:
        return None
    digest = stored.fingerprints.get("--reward")
    if digest == job.fingerprints["--reward"]:
        return None
    lines = StepLog(expanded(out) / "metrics.jsonl").read()
    return digest if lines and lines[-1].get("reward") is None else None


def _accept_mended_reward(folder: RunFolder, job: Job) -> None:
    if stored := RunFolder.stored_manifest(folder.path):
        replace(stored, fingerprints=job.fingerprints).write(folder.path)
    logger.warning(
        "The reward has changed since it failed, and the run goes on with the new one. Earlier figures, "
        "the held-out reward before training among them, are of the old one."
    )


def _load(job: Job, run: Journal) -> Trainer:
    with progress.task(f"Loading {job.settings.model}"):
        trainer = Trainer(job)
    run.note_rejected([each for task in (job.train, job.held_out) if task for each in task.rejected])
    policy = trainer.policy
    logger.info(
        f"{policy.network.size / 1e6:,.1f}M parameters at {policy.quant} on {policy.backend}, "
        f"{counted(len(job.train.rows), 'problem')}, at most about {memory.described(job.plan.peak_bytes)}."
    )
    if (processes := current_group().size) > job.settings.prompts_per_step:
        logger.warning("Some of the %d processes will be idle. Raise --prompts-per-step.", processes)
    return trainer


def _status(metrics: Metrics) -> str:
    accuracy = "" if metrics["accuracy"] is None else f"accuracy {metrics['accuracy']:.0%}  "
    return (
        f"reward {shown_reward(metrics['reward'])}  {accuracy}"
        f"{metrics['completion_tokens'] / metrics['rollout_seconds']:,.0f} tokens/s  mismatch "
        f"{metrics['mismatch_max']:.2g}"
    )


def _fault(trainer: Trainer, steps: Sequence[Metrics]) -> str | None:
    latest = steps[-MOST_STEPS_WITHOUT_REWARD:]
    if len(latest) < MOST_STEPS_WITHOUT_REWARD or any(line["reward"] is not None for line in latest):
        return None
    return (
        f"--reward gave no number for any response in steps {latest[0]['step']} to {latest[-1]['step']}: "
        f"{trainer.judge.last_failure}"
    )


def _held_out(metrics: Metrics) -> str:
    step, accuracy = metrics["step"], metrics["eval_accuracy"]
    graded = None if accuracy is None else f"{accuracy:.1%}, graded by --match {metrics['eval_grader']}"
    if "eval_reward_interval" not in metrics:
        return f"Held-out accuracy at step {step}: {graded}"
    parts = [shown_reward(metrics["eval_reward"], metrics["eval_reward_interval"])]
    if change := metrics.get("eval_reward_change"):
        parts.append(f"change {RewardChange(**change)}")
    if graded:
        parts.append(f"accuracy {graded}")
    return f"Held-out reward at step {step}: {'; '.join(parts)}"
