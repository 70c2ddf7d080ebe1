"""`posttrain sft --dry-run`: one short step, to see what a run would take."""

from dataclasses import dataclass, replace

from posttrain.core import progress
from posttrain.core.text import counted
from posttrain.finetune.job import Job
from posttrain.finetune.trainer import Trainer
from posttrain.training.dry_run import TRIAL_ROWS, measured_gb, memory_line, time_line
from posttrain.training.memory import GB


@dataclass(frozen=True)
class SFTDryRunResult:
    rows: int
    steps: int
    step_share: float
    """The rows of the trial's step, as a share of those in a step of the run."""
    tokens: int
    trained_tokens: int
    loss: float
    """These three are of the trial's step."""
    seconds_per_step: float
    expected_seconds: float
    """If every step is like the trial's. Evaluations are not counted."""
    expected_memory_gb: float
    measured_memory_gb: float
    """The peak of the process, loading and the trial's update included."""

    def __str__(self) -> str:
        return "\n".join(
            [
                f"The run takes {counted(self.steps, 'step')} over {counted(self.rows, 'row')}.",
                f"The trial's step trained {self.trained_tokens:,} of its {self.tokens:,} tokens, "
                f"at a loss of {self.loss:.4f}.",
                time_line(self.expected_seconds, self.seconds_per_step),
                memory_line(self.expected_memory_gb, self.measured_memory_gb, self.step_share),
            ]
        )


def dry_run(job: Job, rows: int) -> SFTDryRunResult:
    batch, steps = min(job.settings.batch_size, rows), job.schedule.steps
    tried = min(batch, TRIAL_ROWS)
    with progress.task("Trying one step"):
        trainer = Trainer(replace(job, settings=job.settings.model_copy(update={"batch_size": tried})))
        metrics, _ = trainer.step()
    seconds = metrics["seconds"] * batch / tried
    return SFTDryRunResult(
        rows=rows,
        steps=steps,
        step_share=tried / batch,
        tokens=metrics["tokens"],
        trained_tokens=metrics["trained_tokens"],
        loss=metrics["loss"],
        seconds_per_step=seconds,
        expected_seconds=seconds * steps,
        expected_memory_gb=job.plan.expected_bytes / GB,
        measured_memory_gb=measured_gb(),
    )
