"""`posttrain score`."""

from typing import TYPE_CHECKING

from posttrain.core.settings import command
from posttrain.parallel import in_team
from posttrain.settings import ScoreSettings

if TYPE_CHECKING:
    from posttrain.quality.publishing import ScoreResult


@command(ScoreSettings)
@in_team()
def score(settings: ScoreSettings) -> "ScoreResult":
    """Score each row by the spectra of its gradients, or by IFD, InsTag, Difficulty and Reward."""
    from posttrain import kernels
    from posttrain.quality.scoring import score_into_folder

    try:
        with kernels.on(settings.device):
            return score_into_folder(settings)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"The scores so far are in {settings.out}. Run the same command to resume."
        ) from None
