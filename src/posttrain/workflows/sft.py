"""`posttrain sft`."""

from posttrain.core.settings import command
from posttrain.finetune.inputs import Inputs
from posttrain.finetune.result import SFTResult
from posttrain.parallel import in_team
from posttrain.settings import SFTSettings


@command(SFTSettings)
@in_team()
def sft(settings: SFTSettings) -> SFTResult:
    """Fine-tune a text or vision-language model on the assistant's turns of conversations."""
    inputs = Inputs.read(settings)

    from posttrain import kernels  # these take seconds, for torch
    from posttrain.finetune.run import run

    with kernels.on(settings.device):
        return run(settings, inputs)
