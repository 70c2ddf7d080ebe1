"""`posttrain sft`."""

from typing import TYPE_CHECKING

from posttrain.core.settings import command
from posttrain.finetune.inputs import Inputs
from posttrain.parallel import in_team
from posttrain.settings import SFTSettings

if TYPE_CHECKING:
    from posttrain.finetune.dry_run import SFTDryRunResult
    from posttrain.finetune.result import SFTResult


@command(SFTSettings)
@in_team()
def sft(settings: SFTSettings) -> "SFTResult | SFTDryRunResult":
    """Fine-tune a text or vision-language model on the assistant's turns of conversations."""
    inputs = Inputs.read(settings)

    from posttrain import kernels  # these take seconds, for torch
    from posttrain.finetune.run import run
    from posttrain.kernels.memory import explaining_shortage

    with kernels.on(settings.device), explaining_shortage():
        return run(settings, inputs)
