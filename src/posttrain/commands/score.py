"""`posttrain score`."""

from typing import TYPE_CHECKING

from posttrain.config.base import command
from posttrain.distributed import in_process_group
from posttrain.selection.settings import ScoreSettings

if TYPE_CHECKING:
    from posttrain.selection.publishing import ScoreResult


@command(ScoreSettings)
@in_process_group()
def score(settings: ScoreSettings) -> "ScoreResult":
    """Score each row by the spectra of its gradients, or by IFD, InsTag, Difficulty and Reward."""
    from posttrain import kernels
    from posttrain.selection.scoring import score_into_folder

    try:
        with kernels.on(settings.device):
            return score_into_folder(settings)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"The scores so far are in {settings.out}. Run the same command to resume."
        ) from None
