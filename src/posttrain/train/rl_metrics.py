"""What an RL step reports about its samples, and the signs that a run is collapsing or learning nothing."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from time import perf_counter
from typing import Any

import numpy as np

from posttrain.core.statistics import known_mean, shown_reward
from posttrain.evaluation import error_tokens
from posttrain.evaluation.samples import Sample, tool_metrics
from posttrain.evaluation.scores import mean_rewards

WINDOW = 5
"""The steps over which a trend is judged."""


def has_signal(group: Sequence[Sample]) -> bool:
    """A group whose rewards are all equal has no advantages, and so teaches nothing."""
    return len({sample.reward for sample in group} - {None}) > 1


def of_samples(groups: Sequence[Sequence[Sample]], logged: Mapping[str, float]) -> dict[str, Any]:
    """`logged` holds the figures that the user's reward functions logged."""
    drawn = [sample for group in groups for sample in group]
    rewards = [sample.reward for sample in drawn if sample.reward is not None]
    lengths, errors = [s.rollout.trained_tokens for s in drawn], [s.error_flags for s in drawn]
    return {
        "reward": fmean(rewards) if rewards else None,
        "accuracy": known_mean(sample.correct for sample in drawn),
        "samples": len(drawn),
        "completion_tokens": sum(lengths),
        "entropy": fmean([sample.rollout.entropy for sample in drawn], lengths),
        "equal_groups": fmean(not has_signal(group) for group in groups),
        "cut_off": fmean(sample.cut_off for sample in drawn),
        "no_answer": fmean(sample.unanswered for sample in drawn),
        "reward_failures": len(drawn) - len(rewards),
        "error_token_rate": float(np.concatenate(errors).mean()),
        "error_token_rate_by_position": error_tokens.rate_by_position(errors),
        **tool_metrics(drawn),
        **{f"rewards/{name}": mean for name, mean in mean_rewards(drawn).items()},
        **{f"reward/{name}": value for name, value in logged.items()},
    }


def of_times(start: float, sampled: float) -> dict[str, float]:
    end = perf_counter()
    return {"seconds": end - start, "rollout_seconds": sampled - start, "update_seconds": end - sampled}


def status(metrics: Mapping[str, Any]) -> str:
    accuracy = "" if metrics["accuracy"] is None else f"accuracy {metrics['accuracy']:.0%}  "
    speed = metrics["completion_tokens"] / metrics["rollout_seconds"]
    reward = shown_reward(metrics["reward"])
    taught = "" if metrics.get("teacher_kl") is None else f"teacher KL {metrics['teacher_kl']:.3f}  "
    return f"reward {reward}  {taught}{accuracy}{speed:,.0f} tokens/s  mismatch {metrics['mismatch_max']:.2g}"


def warnings(history: Sequence[Mapping[str, Any]], window: int = WINDOW) -> dict[str, str]:
    """Returns each sign by its kind, with its remedy. A sign must hold over `window` steps."""

    def series(name: str) -> list[float]:
        return [line[name] for line in history if line.get(name) is not None]

    found = {}
    if len(history) >= min(3, window) and min(series("equal_groups")) == 1 and not series("teacher_kl"):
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
    if series("tool_calls") and not recent("tool_calls"):
        found["no_calls"] = (
            "The latest responses called no tool. Say in the prompt or in --system when to use them, or "
            "first show the model some conversations with `posttrain sft`."
        )
    elif series("tool_calls") and recent("tool_failures") > 0.5 * recent("tool_calls"):
        found["tool_failures"] = (
            f"{recent('tool_failures') / recent('tool_calls'):.0%} of the latest tool calls failed. The "
            "`messages` in samples.jsonl show what the model was told."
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
