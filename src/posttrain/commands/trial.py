"""`posttrain trial`: tests whether choosing rows by a score beats choosing at random, on the user's data."""

import logging
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from posttrain.commands import select
from posttrain.config import ReadingSettings
from posttrain.config.base import Settings, command, defaults_of, read_toml, require
from posttrain.config.task import Match
from posttrain.core import limits, objects
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.statistics import CONFIDENCE, Estimate, mean_estimate
from posttrain.core.text import counted, text_table
from posttrain.data import Conversations, Problems, Reading
from posttrain.runs import OutputFolder
from posttrain.runs.jobs import MAX_WORKERS, Job, Runner
from posttrain.selection.store import StoredScores
from posttrain.tables import own_suffix, write_rows
from posttrain.train.sft import SFTSettings

logger = logging.getLogger(__name__)

_SET_BY_THE_TRIAL = ("data", "eval_data", "out", "seed", "steps", "batch_size", "limit", "eval_before")
_OF_ANSWERS = ("reward", "match", "max_new_tokens")
_FEWEST_ROWS = 30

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
    measure: Literal["loss", "accuracy", "reward"] | None = None
    """What to judge by. For the last two, each model answers the prompts of --eval-data. Default: `reward`
    with a --reward, and else `loss`."""
    reward: tuple[str, ...] = ()
    """FILE.py:FUNCTION or a reward model's id, to judge those answers by."""
    match: Match | None = None
    """How the answers are graded, as in `eval`. For labels and other short text, use `exact`."""
    max_new_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_PASS_TOKENS)
    """The most tokens in an answer. Default: as in `sft`."""
    sft: str | None = Field(default=None, min_length=1)
    """A TOML file of further settings for `sft`, such as `lr`, `model` or `eval_limit`."""
    workers: int = Field(default=1, ge=1, le=MAX_WORKERS)
    """Runs at once. They share the cores, and each needs its own memory."""

    @property
    def judged_by(self) -> str:
        return self.measure or ("reward" if self.reward else "loss")

    @model_validator(mode="after")
    def _answers_are_judged(self) -> Self:
        require(
            {
                "--measure reward needs a --reward.": self.reward or self.measure != "reward",
                "--reward, --match and --max-new-tokens need --measure accuracy or reward.": (
                    self.judged_by != "loss" or not (self.reward or self.match or self.max_new_tokens)
                ),
            }
        )
        return self


def _figure(run: RunSummary, measure: str, when: str = "") -> float | None:
    """Returns a run's held-out figure, which is from before training if `when` is "_before"."""
    if measure == "loss":
        return run["eval_loss" + when]
    return run["benchmarks" + when][0][measure]


@dataclass(frozen=True)
class Arm:
    """The outcome of fine-tuning on one score's choice. Each figure is a mean over the seeds."""

    by: str
    rows: float
    tokens: float
    eval_loss: Estimate
    """It is NaN only if the trial is judged by answers, and its held-out rows have no responses."""
    against_random: Estimate | None
    """Its `held_out` less that of `random`, paired by seed."""
    grad_norm_median: float
    grad_norm_max: float
    loss_spikes: float
    held_out: Estimate
    """The loss, accuracy or reward that the trial is judged by."""

    @classmethod
    def of(
        cls, by: str, runs: Sequence[RunSummary], random: Sequence[RunSummary], measure: str = "loss"
    ) -> Self:
        def mean(name: str) -> float:
            return fmean(run[name] for run in runs)

        own, others = (np.array([_figure(run, measure) for run in each]) for each in (runs, random))
        losses = [run["eval_loss"] for run in runs]
        return cls(
            by,
            mean("rows"),
            mean("tokens_seen"),
            Estimate(math.nan, None) if None in losses else mean_estimate(losses),
            None if by == "random" else mean_estimate(own - others),
            mean("grad_norm_median"),
            mean("grad_norm_max"),
            mean("loss_spikes"),
            mean_estimate(own),
        )


@dataclass(frozen=True)
class TrialResult:
    out: str
    seeds: int
    eval_loss_before: float
    arms: list[Arm]
    """Best first."""
    measure: str
    before: float
    """That measure, before training."""
    too_small: str | None
    """Why the trial could not have shown an effect, if it could not."""

    @property
    def better_than_random(self) -> list[str]:
        return _winners(self.arms, self.measure)

    def __str__(self) -> str:
        style = ".1%" if self.measure == "accuracy" else ".4f"
        outcome = ["By", "Rows", "Tokens", f"Held-out {self.measure}", "Less random's"]
        stability = ["Gradient norm", "Its peak", "Spikes"]
        lines = [
            [
                arm.by,
                f"{arm.rows:,.0f}",
                f"{arm.tokens:,.0f}",
                f"{arm.held_out:{style}}",
                f"{arm.against_random:+{style}}" if arm.against_random else "",
                f"{arm.grad_norm_median:.2f}",
                f"{arm.grad_norm_max:.2f}",
                f"{arm.loss_spikes:.1f}",
            ]
            for arm in self.arms
        ]
        verdict = f"No score is clearly better than random. {self.too_small or ''}".strip()
        if winners := self.better_than_random:
            verdict = f"Clearly better than random: {', '.join(winners)}."
        method = (
            f"Held-out {self.measure} was {self.before:{style}} before. Intervals are {CONFIDENCE:.0%}, over "
            f"{self.seeds} seeds."
        )
        return "\n".join([verdict, text_table([outcome + stability, *lines]), method])


def _better(measure: str) -> int:
    return -1 if measure == "loss" else 1


def _winners(arms: Sequence[Arm], measure: str) -> list[str]:
    gaps = {arm.by: arm.against_random.interval for arm in arms if arm.against_random}
    return [by for by, ends in gaps.items() if ends and all(_better(measure) * end > 0 for end in ends)]


def _why_too_small(arms: Sequence[Arm], measure: str, before: float) -> str | None:
    """A score can hardly add more than training itself brings, so the noise must be well under that."""
    if _winners(arms, measure):
        return None
    if (rows := min(arm.rows for arm in arms)) < _FEWEST_ROWS:
        return f"The budget is too small to tell, as a selection had only {rows:.0f} rows. Raise --tokens."
    gain = max(_better(measure) * (arm.held_out.value - before) for arm in arms)
    radii = [np.ptp(gap.interval) / 2 for arm in arms if (gap := arm.against_random) and gap.interval]
    if radii and min(radii) >= gain / 2:
        return (
            f"The trial is too small to tell: training gained at most {max(gain, 0):.3g}, and the intervals "
            f"are ±{min(radii):.3g} or wider. Raise --tokens or --seeds, or the `lr` in --sft."
        )
    return None


@command(TrialSettings, positional="folder")
def trial(settings: TrialSettings) -> TrialResult:
    """Fine-tune on equal token budgets chosen by each score, by length and at random."""
    if any(map(objects.is_object, (settings.eval_data, *settings.reward))):
        raise UserError(
            "`trial` trains in other processes, so its `eval_data` must be a file or a folder, and its "
            "`reward` in a file."
        )
    scores, measure = StoredScores.read(settings.folder), settings.judged_by
    if scores.has_metric("pass_rate"):
        raise UserError(f"`trial` fine-tunes, and {scores.folder} scores problems for RL.")
    named = [name.strip() for each in settings.by for name in each.split(",")]
    arms = list(dict.fromkeys(["random", *(named or select.available(scores))]))
    shared = _sft_settings(settings, scores)
    chosen = {
        (by, seed): select.within_budget(select.ranked(scores, by, seed), settings.tokens, in_tokens=True)
        for seed in range(settings.seeds)
        for by in arms
    }
    if (fewest := min(map(len, chosen.values()))) < _FEWEST_ROWS:
        logger.warning(
            f"A selection has only {counted(fewest, 'row')}, too few to show much. Raise --tokens."
        )
    identity, may_change = settings.model_dump() | {"sft": shared}, ("folder", "by", "seeds", "workers")
    with OutputFolder.open(
        settings.out, identity, {}, may_change, "trial", defaults=defaults_of(settings)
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
        each.name: each.result
        for each in outcomes
        if each.result and _figure(each.result, measure) is not None
    }
    if failed := [each for each in outcomes if each.name not in results]:
        raise UserError(
            f"{len(failed)} of {len(jobs)} runs failed. "
            f"{failed[0].name}: {failed[0].error or f'its {measure} is not finite.'}\n"
            "The same command tries only those again."
        )
    runs = {by: [results[f"{by}-{seed}"] for seed in range(settings.seeds)] for by in arms}
    summaries = [Arm.of(by, runs[by], runs["random"], measure) for by in arms]
    summaries.sort(key=lambda arm: -_better(measure) * arm.held_out.value)
    figures = (_figure(runs["random"][0], each, "_before") for each in ("loss", measure))
    loss_before, before = (math.nan if each is None else each for each in figures)
    too_small = _why_too_small(summaries, measure, before)
    return TrialResult(str(folder.path), settings.seeds, loss_before, summaries, measure, before, too_small)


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
    if settings.judged_by != "loss":
        judging = {name: value for name in _OF_ANSWERS if (value := settings.model_dump(mode="json")[name])}
        shared |= judging | {"benchmark": [settings.eval_data]}
    checked = SFTSettings(**shared, data=settings.folder, eval_data=settings.eval_data, out=settings.out)
    # A bad file is refused now, not in each run.
    reading, needs_replies = Reading.of(vars(checked)), settings.judged_by == "loss"
    if settings.judged_by == "accuracy":
        Problems(settings.eval_data, "test", reading)
    held_out = Conversations(settings.eval_data, "test", reading, need_replies=needs_replies)
    return shared | ({"eval_data": settings.eval_data} if held_out.has_replies else {})
