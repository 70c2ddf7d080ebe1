"""`posttrain score`: a score for each row of a data set, to choose or compare data by."""

from posttrain.config.base import command
from posttrain.distributed import in_process_group
from posttrain.selection.scoring import ScoreResult, score_into_folder
from posttrain.selection.settings import ScoreSettings


@command(ScoreSettings)
@in_process_group()
def score(settings: ScoreSettings) -> ScoreResult:
    """Score each row by its likeness to a target, its gradients, a classic metric, or its pass rate."""
    from posttrain import kernels

    try:
        with kernels.on(settings.device):
            return score_into_folder(settings)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"The scores so far are in {settings.out}. Run the same command to resume."
        ) from None
