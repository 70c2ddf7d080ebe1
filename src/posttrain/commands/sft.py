"""`posttrain sft`."""

from typing import TYPE_CHECKING

from posttrain.config.base import command
from posttrain.distributed import in_process_group
from posttrain.finetune.inputs import Inputs
from posttrain.runs.prompting import as_trained, stored_settings
from posttrain.train.settings import SFTSettings

if TYPE_CHECKING:
    from posttrain.finetune.dry_run import SFTDryRunResult
    from posttrain.finetune.result import SFTResult


@command(SFTSettings)
@in_process_group()
def sft(settings: SFTSettings) -> "SFTResult | SFTDryRunResult":
    """Fine-tune a text or vision-language model on the assistant's turns of conversations."""
    resumed = stored_settings(settings.out)
    settings = as_trained(settings, settings.model, settings.data, "train", resumed)
    inputs = Inputs.read(settings)

    from posttrain import kernels  # these take seconds, for torch
    from posttrain.finetune.run import run
    from posttrain.kernels.memory import explaining_shortage

    with kernels.on(settings.device), explaining_shortage():
        return run(settings, inputs)
