"""The study's tables and plot."""

from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import markdown
from benchmarks.trials import accuracies, pooled, with_interval

Outcome = dict[str, Any]
Runs = dict[str, list[Outcome]]

CONTRASTS = (
    ("Aligned", "Full precision"),
    ("Aligned", "Unaligned"),
    ("Aligned", "Unaligned, truncated IS"),
)


def tables(
    untrained: Outcome, runs: Runs, lrs: dict[str, float], pilots: dict[str, dict[float, float]]
) -> str:
    start = {
        "Policy": f"{100 * fmean(untrained['policy']):.1f}",
        "Master weights": f"{100 * fmean(untrained['master']):.1f}",
    }
    arms = [
        {
            "Arm": arm,
            "lr": f"{lrs[arm]:g}",
            "Policy": with_interval(accuracies(each, "policy")),
            "Master weights": with_interval(accuracies(each, "master")),
            "`mismatch_max`": f"{max(pooled(each, 'mismatch_max')):.2g}",
            "`mismatch_kl`": f"{fmean(pooled(each, 'mismatch_kl')):.2g}",
            "Seconds a step": f"{median(pooled(each, 'seconds')):.1f}",
        }
        for arm, each in runs.items()
    ]
    arms.insert(0, dict.fromkeys(arms[0], "") | {"Arm": "Before training"} | start)
    contrasts = [
        {"Difference, paired by seed": f"{one} − {other}"}
        | {
            label: with_interval(accuracies(runs[one], key) - accuracies(runs[other], key), "+")
            for label, key in (("Policy", "policy"), ("Master weights", "master"))
        }
        for one, other in CONTRASTS
    ]
    tried = [
        {"Pilot": arm} | {f"lr {lr:g}": f"{score:.0%}" for lr, score in each.items()}
        for arm, each in pilots.items()
    ]
    return "\n\n".join(markdown.table(rows) for rows in (arms, contrasts, tried) if rows) + "\n"


def plot(untrained: Outcome, runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    curves, policy, master = figure.subplots(1, 3, width_ratios=[3, 2, 2])
    for place, (arm, each) in enumerate(runs.items()):
        rewards = np.mean([run["reward"] for run in each], axis=0)
        curves.plot(range(1, len(rewards) + 1), rewards, label=arm, color=f"C{place}")
        for axes, key in ((policy, "policy"), (master, "master")):
            scores = accuracies(each, key)
            axes.barh(place, scores.mean(), color=f"C{place}", alpha=0.45)
            axes.plot(scores, [place] * len(each), "o", color=f"C{place}", markersize=4)
    curves.set(xlabel="Step", ylabel="Training reward, mean of seeds")
    curves.locator_params(axis="x", integer=True)
    curves.legend(frameon=False, fontsize=8)
    for axes, key, title in (
        (policy, "policy", "The policy as sampled"),
        (master, "master", "Master weights"),
    ):
        axes.axvline(100 * fmean(untrained[key]), color="grey", linestyle=":")
        axes.set(
            title=title,
            xlabel="Held-out accuracy, %",
            yticks=[],
            ylim=(len(runs) - 0.4, -0.6),
        )
    policy.set_yticks(range(len(runs)), list(runs), fontsize=8)
    master.sharex(policy)
    figure.savefig(path, dpi=110)
