"""`posttrain rl`."""

from typing import TYPE_CHECKING

from posttrain.config.base import command
from posttrain.distributed import in_process_group
from posttrain.reinforce.inputs import Inputs
from posttrain.runs.prompting import as_trained, stored_settings
from posttrain.train.settings import RLSettings

if TYPE_CHECKING:
    from posttrain.reinforce.dry_run import DryRunResult
    from posttrain.reinforce.result import RLResult


@command(RLSettings)
@in_process_group()
def rl(settings: RLSettings) -> "RLResult | DryRunResult":
    """Train a model by reinforcement learning on its own graded responses."""
    resumed = stored_settings(None if settings.dry_run else settings.out)
    settings = as_trained(settings, settings.model, settings.data, "train", resumed)
    inputs = Inputs.read(settings)

    from posttrain import kernels  # these take seconds, for torch
    from posttrain.reinforce import dry_run, job, run

    with kernels.on(settings.device):
        checked = job.Job.of(settings, inputs)
        if settings.dry_run or not settings.out:
            return dry_run.dry_run(checked)
        return run.run_in(settings.out, checked)
