"""Signs that a run is collapsing or learning nothing, each with its remedy."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

WINDOW = 5


def warnings(history: Sequence[Mapping[str, Any]], window: int = WINDOW) -> dict[str, str]:
    """By kind, from the metrics of the training steps so far. A sign must hold over `window` steps."""

    def series(name: str) -> list[float]:
        return [line[name] for line in history if line.get(name) is not None]

    found = {}
    if len(history) >= min(3, window) and min(series("equal_groups")) == 1:
        rewards = set(series("reward"))
        always = f" (always {rewards.pop():g})" if len(rewards) == 1 else ""
        found["equal"] = (
            f"In every group so far all rewards were equal{always}, so there is nothing to learn from. Read "
            "some responses, and check --reward and the answer column. If the model is always wrong, "
            "use easier problems or raise --group-size or --max-new-tokens; if always right, use harder ones."
        )
    if len(history) < window:
        return found

    def recent(name: str) -> float:
        return fmean(series(name)[-window:])

    if not found and recent("equal_groups") > 0.8:
        found["equal"] = (
            f"{recent('equal_groups'):.0%} of the latest groups had equal rewards, and taught nothing. Raise "
            "--group-size or --temperature, set --redraws, or use problems that the model gets right "
            "only at times."
        )
    if recent("cut_off") > 0.5:
        found["cut_off"] = (
            f"{recent('cut_off'):.0%} of the latest responses were cut off. Raise --max-new-tokens, or "
            "end them with --stop."
        )
    if recent("error_token_rate") > 0.2:
        found["errors"] = (
            f"{recent('error_token_rate'):.0%} of the latest tokens are in repeated or garbled spans. "
            "Use a --quant with more bits, or lower --lr or --max-new-tokens."
        )
    if len(history) < 2 * window:
        return found

    if recent("entropy") < 0.2 * (entropy := fmean(series("entropy")[:window])):
        found["entropy"] = (
            f"Entropy has fallen from {entropy:.2f} to {recent('entropy'):.2f}, so the model has "
            "nearly stopped exploring. If reward has stopped rising, lower --lr, raise --temperature or "
            "add --kl 0.01."
        )
    if len(rewards_so_far := series("reward")) >= 2 * window:
        best = max(fmean(rewards_so_far[at : at + window]) for at in range(len(rewards_so_far) - window))
        # Steps differ by their problems alone, so a fall must stand clear of the usual step-to-step change.
        usual = median(abs(b - a) for a, b in pairwise(rewards_so_far))
        if best - recent("reward") > max(0.5 * abs(best), 3 * usual):
            found["reward"] = (
                f"Reward has fallen from {best:.2f} to {recent('reward'):.2f}. Start again with a "
                "lower --lr, fewer --updates-per-rollout, or --kl 0.01."
            )
    return found
