"""`posttrain trial`: tests whether choosing rows by a score beats choosing at random, on the user's data."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from pydantic import Field

from posttrain.commands import select
from posttrain.config import ReadingSettings
from posttrain.config.base import Settings, command, read_toml
from posttrain.core import objects
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.statistics import CONFIDENCE, Estimate, mean_estimate
from posttrain.core.text import text_table
from posttrain.data import Conversations, Reading
from posttrain.runs import OutputFolder
from posttrain.runs.jobs import MAX_WORKERS, Job, Runner
from posttrain.selection.store import StoredScores
from posttrain.tables import own_suffix, write_rows
from posttrain.train.sft import SFTSettings

_SET_BY_THE_TRIAL = ("data", "eval_data", "out", "seed", "steps", "batch_size", "limit", "eval_before")

RunSummary = Mapping[str, Any]
"""The result of one `posttrain sft` job."""


class TrialSettings(Settings):
    folder: str = Field(min_length=1)
    """The --out folder of `posttrain score`."""
    eval_data: str = Field(min_length=1)
    """Held-out rows, like those that the model is meant for."""
    tokens: int = Field(ge=1, le=sys.maxsize)
    """The budget of each selection."""
    out: str = Field(min_length=1)
    """Holds the selections and their runs. The same command resumes; more --seeds or --by add to it."""
    by: tuple[str, ...] = ()
    """A score to try, beside `random`. Default: `length`, and every score in the folder."""
    seeds: int = Field(default=3, ge=2, le=1000)
    """Runs for each score."""
    steps: int = Field(default=16, ge=1, le=10**9)
    """Each selection is split into about this many batches, so that short rows get no more updates."""
    sft: str | None = Field(default=None, min_length=1)
    """A TOML file of further settings for `sft`, such as `lr`, `model` or `eval_limit`."""
    workers: int = Field(default=1, ge=1, le=MAX_WORKERS)
    """Runs at once. They share the cores, and each needs its own memory."""


@dataclass(frozen=True)
class Arm:
    """The outcome of fine-tuning on one score's choice. Each figure is a mean over the seeds."""

    by: str
    rows: float
    tokens: float
    eval_loss: Estimate
    against_random: Estimate | None
    """Its loss less that of `random`, paired by seed."""
    grad_norm_median: float
    grad_norm_max: float
    loss_spikes: float

    @classmethod
    def of(cls, by: str, runs: Sequence[RunSummary], random: Sequence[RunSummary]) -> Self:
        def mean(name: str) -> float:
            return fmean(run[name] for run in runs)

        gaps = [own["eval_loss"] - other["eval_loss"] for own, other in zip(runs, random, strict=True)]
        return cls(
            by,
            mean("rows"),
            mean("tokens_seen"),
            mean_estimate(run["eval_loss"] for run in runs),
            None if by == "random" else mean_estimate(gaps),
            *map(mean, ("grad_norm_median", "grad_norm_max", "loss_spikes")),
        )


@dataclass(frozen=True)
class TrialResult:
    out: str
    seeds: int
    eval_loss_before: float
    arms: list[Arm]
    """Best first."""

    @property
    def better_than_random(self) -> list[str]:
        gaps = {arm.by: arm.against_random.interval for arm in self.arms if arm.against_random}
        return [by for by, interval in gaps.items() if interval and interval[1] < 0]

    def __str__(self) -> str:
        outcome = ["By", "Rows", "Tokens", "Held-out loss", "Less random's"]
        stability = ["Gradient norm", "Its peak", "Spikes"]
        lines = [
            [
                arm.by,
                f"{arm.rows:,.0f}",
                f"{arm.tokens:,.0f}",
                f"{arm.eval_loss:.4f}",
                f"{arm.against_random:+.4f}" if arm.against_random else "",
                f"{arm.grad_norm_median:.2f}",
                f"{arm.grad_norm_max:.2f}",
                f"{arm.loss_spikes:.1f}",
            ]
            for arm in self.arms
        ]
        verdict = "No score is clearly better than random."
        if winners := self.better_than_random:
            verdict = f"Clearly better than random: {', '.join(winners)}."
        method = (
            f"Held-out loss was {self.eval_loss_before:.4f} before. Intervals are {CONFIDENCE:.0%}, over "
            f"{self.seeds} seeds."
        )
        return "\n".join([verdict, text_table([outcome + stability, *lines]), method])


@command(TrialSettings, positional="folder")
def trial(settings: TrialSettings) -> TrialResult:
    """Fine-tune on equal token budgets chosen by each score, by length and at random."""
    if objects.is_object(settings.eval_data):
        raise UserError("`trial` trains in other processes, so its `eval_data` must be a file or a folder.")
    scores = StoredScores.read(settings.folder)
    named = [name.strip() for each in settings.by for name in each.split(",")]
    arms = list(dict.fromkeys(["random", *(named or select.available(scores))]))
    shared = _sft_settings(settings, scores)
    chosen = {
        (by, seed): select.within_budget(select.ranked(scores, by, seed), settings.tokens, in_tokens=True)
        for seed in range(settings.seeds)
        for by in arms
    }
    identity = settings.model_dump() | {"sft": shared}
    with OutputFolder.open(
        settings.out, identity, {}, ("folder", "by", "seeds", "workers"), "trial"
    ) as folder:
        jobs: list[Job] = []
        for (by, seed), lines in chosen.items():
            rows = [each.source for each in select.originals(scores, lines) if each.source]
            data = folder.path / "selections" / f"{by}-{seed}{own_suffix(rows[0])}"
            write_rows(rows, data, for_people=False)
            own = {"data": str(data), "seed": seed, "batch_size": math.ceil(len(lines) / settings.steps)}
            images = {"image_folder": str(rows[0].file.parent)} if rows[0].file else {}
            jobs.append(Job(f"{by}-{seed}", "sft", images | shared | own | {"eval_before": not jobs}))
        outcomes = Runner(folder.path, settings.workers).run(jobs)
    results = {
        each.name: each.result for each in outcomes if each.result and each.result["eval_loss"] is not None
    }
    if failed := [each for each in outcomes if each.name not in results]:
        raise UserError(
            f"{len(failed)} of {len(jobs)} runs failed. "
            f"{failed[0].name}: {failed[0].error or 'its loss is not finite.'}\n"
            "The same command tries only those again."
        )
    runs = {by: [results[f"{by}-{seed}"] for seed in range(settings.seeds)] for by in arms}
    summaries = sorted(
        (Arm.of(by, runs[by], runs["random"]) for by in arms), key=lambda arm: arm.eval_loss.value
    )
    return TrialResult(str(folder.path), settings.seeds, runs["random"][0]["eval_loss_before"], summaries)


def _sft_settings(settings: TrialSettings, scores: StoredScores) -> dict[str, Any]:
    """Rows are read and cut as they were when they were scored."""
    further = read_toml(expanded(settings.sft)) if settings.sft else {}
    further = {name.replace("-", "_"): value for name, value in further.items()}
    if taken := [name for name in _SET_BY_THE_TRIAL if name in further]:
        raise UserError(
            f"{settings.sft} sets {', '.join(taken)}, which the trial sets for each run. Remove them."
        )
    names = ("model", "max_tokens", *(name for name in ReadingSettings.model_fields if name != "config"))
    shared = {name: value for name in names if (value := scores.settings.get(name))} | further
    checked = SFTSettings(**shared, data=settings.folder, eval_data=settings.eval_data, out=settings.out)
    # A bad file is refused now, not in each run.
    Conversations(settings.eval_data, "test", Reading.of(vars(checked)))
    return shared | {"eval_data": settings.eval_data}
