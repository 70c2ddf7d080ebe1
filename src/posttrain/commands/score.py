"""`posttrain score`: a score for each row of a data set, to choose or compare data by."""

from posttrain.config.base import command
from posttrain.distributed import in_process_group
from posttrain.selection.scoring import ScoreResult, ScoreSettings, score_into_folder


@command(ScoreSettings)
@in_process_group()
def score(settings: ScoreSettings) -> ScoreResult:
    """Score each row by the spectra of its gradients, or by IFD, InsTag, Difficulty and Reward."""
    from posttrain import kernels

    try:
        with kernels.on(settings.device):
            return score_into_folder(settings)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"The scores so far are in {settings.out}. Run the same command to resume."
        ) from None
