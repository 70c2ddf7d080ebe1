"""The loop around the trainer, with its logs, evaluations and checkpoints."""

import logging
from time import monotonic

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.interrupts import deferred_interrupt
from posttrain.reinforce import budget, health
from posttrain.reinforce.job import Job
from posttrain.reinforce.result import RLResult
from posttrain.reinforce.trainer import Metrics, Trainer
from posttrain.runs import RunFolder

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 600
# A data file may move, as its contents are fingerprinted. Less memory changes only the order of sums.
_MAY_CHANGE = (
    "steps",
    "eval_every",
    "checkpoint_every",
    "data",
    "eval_data",
    "memory_gb",
    "micro_batch_tokens",
)


def run_in(out: str, job: Job) -> RLResult:
    settings = job.settings
    with RunFolder.open(out, settings.model_dump(), job.fingerprints, _MAY_CHANGE) as run:
        checkpoint = run.resume()
        if checkpoint and checkpoint.step > settings.steps:
            raise UserError(
                f"{run.path} is already at step {checkpoint.step}. Raise --steps, or use another --out."
            )
        with progress.task(f"Loading {settings.model}"):
            trainer = Trainer(job)
            if checkpoint:
                trainer.restore(checkpoint)
        _announce(trainer)
        if job.held_out and not checkpoint:
            run.record({"step": 0} | trainer.totals() | _evaluate(trainer))
        _train(trainer, run)
        if job.held_out and settings.steps not in trainer.counters.evaluations:
            _evaluate(trainer)
        return RLResult.of(run, trainer)


def _train(trainer: Trainer, run: RunFolder) -> None:
    settings, saved_at, warned = trainer.settings, monotonic(), set[str]()
    history = [line for line in run.metrics() if line["step"]]
    with deferred_interrupt() as interrupt:
        with progress.task("Training", total=settings.steps, done=trainer.counters.step) as task:
            while trainer.counters.step < settings.steps and not interrupt.requested:
                metrics, samples = trainer.step()
                step, last = metrics["step"], metrics["step"] == settings.steps
                if trainer.job.held_out and (last or _is_due(step, settings.eval_every)):
                    metrics |= _evaluate(trainer)
                run.record(metrics, [sample.record() | {"advantage": sample.advantage} for sample in samples])
                history.append(metrics)
                task.advance(status=_status(metrics))
                for kind, warning in health.warnings(history, min(health.WINDOW, settings.steps)).items():
                    if kind not in warned:
                        warned.add(kind)
                        logger.warning(warning)
                overdue = (
                    not settings.checkpoint_every and monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
                )
                if last or overdue or _is_due(step, settings.checkpoint_every):
                    run.save_checkpoint(step, trainer.learner.state(), trainer.state())
                    saved_at = monotonic()
        step = trainer.counters.step
        if step < settings.steps:
            run.save_checkpoint(step, trainer.learner.state(), trainer.state())
        with progress.task("Saving the model"), run.replacing_model() as folder:
            trainer.policy.save(folder)
        if step < settings.steps:
            raise KeyboardInterrupt(f"Saved step {step} in {run.path}. Run the same command to resume.")


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _evaluate(trainer: Trainer) -> Metrics:
    with progress.task("Evaluating"):
        result = trainer.evaluate()
    logger.info("Held-out accuracy at step %d: %.1f%%", trainer.counters.step, 100 * result.accuracy)
    return {"eval_accuracy": result.accuracy, "eval_interval": result.interval, "eval_reward": result.reward}


def _announce(trainer: Trainer) -> None:
    job, policy = trainer.job, trainer.policy
    logger.info(
        f"{policy.network.size / 1e6:,.0f}M parameters at {policy.quant} on {policy.backend}, "
        f"{len(job.train.items):,} problems, at most about {job.plan.peak_bytes / budget.GB:.1f} GB."
    )
    if trainer.counters.step:
        logger.info("Resuming after step %d.", trainer.counters.step)


def _status(metrics: Metrics) -> str:
    reward = "none" if metrics["reward"] is None else f"{metrics['reward']:.3f}"
    return (
        f"reward {reward}  accuracy {metrics['accuracy']:.0%}  "
        f"{metrics['completion_tokens'] / metrics['rollout_seconds']:,.0f} tokens/s  mismatch "
        f"{metrics['mismatch_max']:.2g}"
    )
