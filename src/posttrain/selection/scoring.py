"""The work of `score`: runs each metric on the rows that it has not reached, and joins their results."""

import difflib
import itertools
import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import numpy as np
from pydantic import Field, field_validator, model_validator

from posttrain.config.base import Settings, defaults_of, flag, with_defaults
from posttrain.config.common import CodeSettings, DataSettings, DeviceSettings
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.interrupts import deferred_interrupt
from posttrain.core.text import counted
from posttrain.data import Conversation, Conversations, Notes, Reading, Rejected, UnusableRow
from posttrain.data.rejected import report
from posttrain.distributed import RANK_ZERO, RankZeroResource, current_group, was_launched
from posttrain.runs.output import StepLog
from posttrain.runs.prompting import as_trained
from posttrain.selection.store import (
    FIELDS,
    SCORES,
    SPECTRAL,
    RowCheck,
    ScoreFolder,
    fingerprint,
    part_of,
    residuals,
    source_rows,
)

if TYPE_CHECKING:
    from posttrain.selection.scorers import Scorer

logger = logging.getLogger(__name__)

METRIC_OPTIONS = {
    "spectrum": ("window", "mlp", "similarities"),
    "ifd": ("ifd_model",),
    "reward": ("reward_model",),
    "instag": ("judge",),
    "difficulty": ("judge",),
}
"""Each metric, and the settings that its values depend on."""

_MAY_CHANGE = (
    "data",
    "device",
    "encoding",
    "template_date",
    "trust_remote_code",
    "image_folder",
    "metrics",
    "limit",
    "judge_url",
    "judge_timeout",
)
_ADVICE = "Use the same --data, or another --out."
_ROWS_PER_PROCESS = 8
"""The rows that each of several processes scores at a time, so that long and short rows even out."""
_QUERY = re.compile(r"(api-version=[\w.-]+)?")
_ALWAYS = ("prompt_tokens", "response_tokens", "cut_tokens", "loss", *SPECTRAL)
_ONLY_IN_LOGS = ("layers", "reply", "failure")

Prepared = tuple[Conversation | Rejected, dict[str, int | str]]
"""A row with its token counts, or with the reason why it is `rejected`."""


class SpectrumSettings(Settings):
    window: int = Field(default=32, ge=2, le=10**9)
    """The `_window` scores come from the gradient's part at this many positions, a response's first."""
    mlp: bool = False
    """Also keep the spectra of each layer's MLP."""
    similarities: bool = False
    """Also keep the cosines between gradients, within a layer and between neighbouring layers."""


class OtherModelSettings(Settings):
    ifd_model: str | None = Field(default=None, min_length=1)
    """The model that IFD is measured on. Default: --model."""
    reward_model: str | None = Field(default=None, min_length=1)
    """A sequence-classification model, for the reward metric."""
    judge: str | None = Field(default=None, min_length=1)
    """For instag and difficulty: a local chat model, or a model's name at --judge-url. Default: --model."""
    judge_url: str | None = Field(default=None, min_length=1)
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Its key is $POSTTRAIN_JUDGE_KEY."""
    judge_timeout: float = Field(default=60.0, gt=0, le=10**6)
    """Seconds to wait for each of its replies."""


class ScoreSettings(OtherModelSettings, SpectrumSettings, CodeSettings, DeviceSettings, DataSettings):
    model: str = Field(min_length=1)
    """A Hugging Face Hub id, a model's folder, or a run folder."""
    out: str = Field(min_length=1)
    """The folder for the scores. The same command resumes; more --metrics or a larger --limit add to it."""
    metrics: tuple[str, ...] = ("spectrum",)
    """Any of spectrum, ifd, instag, difficulty and reward, with commas between."""
    limit: int | None = Field(default=None, ge=1, le=sys.maxsize)
    """Score only the first this many rows."""
    max_tokens: int = Field(default=1024, ge=2, le=10**12)
    """Longer rows are cut here, and marked in `cut_tokens`."""

    @field_validator("metrics")
    @classmethod
    def _known_metrics(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = [name.strip().lower() for each in given for name in each.split(",") if name.strip()]
        for name in names or [""]:
            if name not in METRIC_OPTIONS:
                nearest = difflib.get_close_matches(name, METRIC_OPTIONS, n=1, cutoff=0)[0]
                raise ValueError(f"{name!r} is none of {', '.join(METRIC_OPTIONS)}. Did you mean {nearest}?")
        return tuple(name for name in METRIC_OPTIONS if name in names)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.judge_url:
            _check_address(self.judge_url)  # not a field's rule, whose message would repeat any key in it
            if not self.judge:
                raise ValueError("--judge-url needs --judge, the name of a model that it serves.")
        return self


def _check_address(url: str) -> None:
    try:
        address = urlsplit(url)
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise ValueError(
            "--judge-url starts with http:// or https:// and a host, as in http://localhost:8000/v1."
        )
    if address.username or address.password or address.fragment or not _QUERY.fullmatch(address.query):
        raise ValueError(
            "--judge-url is saved with the scores, so it cannot hold a password, a fragment, or any query "
            "but ?api-version=. Put the key in POSTTRAIN_JUDGE_KEY."
        )


@dataclass(frozen=True)
class ScoreResult:
    out: str
    rows: int
    scored: int
    rejected: int
    cut: int
    """Rows that were longer than --max-tokens."""
    means: dict[str, float]
    missing: dict[str, int]
    """For each metric, the scored rows that it gave no value."""

    def __str__(self) -> str:
        lines = [f"Scored {self.scored:,} of {counted(self.rows, 'row')}; --max-tokens cut {self.cut:,}."]
        lines += [f"  {name:<24}mean {mean:.4g}" for name, mean in self.means.items()]
        lines += [
            f"No {metric} value for {counted(count, 'row')}."
            for metric, count in self.missing.items()
            if count
        ]
        lines.append(f"The scores are in {self.out}/{SCORES}. `posttrain select` chooses by them.")
        return "\n".join(lines)


def score_into_folder(settings: ScoreSettings) -> ScoreResult:
    group, out = current_group(), settings.out
    started = group.on_rank_zero(
        lambda: [name for name in METRIC_OPTIONS if not part_of(out, name).is_empty()]
    )
    fixed = {option for metric in started for option in METRIC_OPTIONS[metric]}
    stored = group.on_rank_zero(lambda: ScoreFolder.stored_settings(out))
    settings = with_defaults(settings, {name: stored[name] for name in fixed & stored.keys()})
    settings = as_trained(settings, settings.model, settings.data, "train", stored)
    if "reward" in settings.metrics and not settings.reward_model:
        raise UserError("The reward metric needs --reward-model, a sequence-classification model.")
    data = Conversations(settings.data, "train", Reading.of(vars(settings)))
    unread = [row if isinstance(row, Rejected) else None for row in itertools.islice(data, settings.limit)]
    if all(unread):
        report(settings.data, 0, [row for row in unread if row])

    from posttrain.selection.scorers import Scorers  # takes seconds, for torch

    scorers = Scorers(settings, spaced=data.layout.formatted)
    if scorers.template.shows_date:
        settings = with_defaults(settings, {"template_date": scorers.template.today.isoformat()})
    free = {option for options in METRIC_OPTIONS.values() for option in options} - fixed
    metrics = [metric for metric in METRIC_OPTIONS if metric in (*started, *settings.metrics)]
    _warn_of_unused(settings, metrics)
    weights = {"--model": digest} if (digest := scorers.source.fingerprint()) else {}
    saved = settings.model_dump() | {"metrics": metrics} | _absolute(settings)

    def prepared(start: int, end: int, notes: Notes | None = None) -> Iterator[Prepared]:
        for row in itertools.islice(source_rows(vars(settings), end), start, None):
            try:
                if isinstance(row, Rejected):
                    raise UnusableRow(row.reason)
                transcripts, losses = scorers.template.transcripts(row, settings.max_tokens)
            except UnusableRow as reason:
                yield row, {"rejected": str(reason)}
                continue
            if notes:
                notes.add(row.where, losses, row.unused_columns)
            trained = sum(each.trained_tokens for each in transcripts)
            lengths = {"prompt_tokens": sum(map(len, transcripts)) - trained, "response_tokens": trained}
            yield row, {**lengths, "cut_tokens": sum(each.cut_tokens for each in transcripts)}
        if notes:
            notes.warn(settings.data)

    may_change = {*_MAY_CHANGE, *free, *(["model"] if weights else [])}
    group.require_same(weights | {"--data": data.digest})
    defaults = defaults_of(settings)
    with group.delegate(
        lambda: ScoreFolder.open(out, saved, weights, may_change, "score", defaults=defaults)
    ) as folder:
        done = group.on_rank_zero(lambda: {metric: _checked_count(settings, metric) for metric in metrics})
        for metric in (metric for metric in settings.metrics if done[metric] < len(unread)):
            with progress.task(f"Loading the model for {metric}"):
                scorer = scorers.load(metric)
            # An endpoint does the work itself, and its replies are cached in rank 0's folder.
            remote = settings.judge_url and "judge" in METRIC_OPTIONS[metric]
            waiting = prepared(done[metric], len(unread))
            with progress.task(f"Scoring {metric}", total=len(unread), done=done[metric]) as task:
                _score_rows(folder, metric, scorer, waiting, 1 if remote else group.size, task)
        every_row = prepared(0, max(len(unread), *done.values()), Notes())
        return folder.do(lambda held: publish(held, settings.data, metrics, every_row))


def _score_rows(
    folder: RankZeroResource[ScoreFolder],
    metric: str,
    scorer: "Scorer",
    waiting: Iterator[Prepared],
    processes: int,
    task: progress.ProgressTask,
) -> None:
    group = folder.group
    each_takes = max(scorer.rows_at_once, _ROWS_PER_PROCESS if processes > 1 else 1)
    with deferred_interrupt(launched=was_launched()) as interrupt:
        while chunk := list(itertools.islice(waiting, processes * each_takes)):
            ranks = group.partition([*map(_length, chunk)]) if processes > 1 else [RANK_ZERO] * len(chunk)
            lines = group.merge(_lines(scorer, group.share(chunk, ranks)), ranks)
            folder.do(partial(ScoreFolder.append, metric=metric, lines=lines))
            task.advance(len(chunk))
            if group.any(interrupt.requested):
                raise KeyboardInterrupt


def _length(row: Prepared) -> int:
    return sum(int(row[1].get(part, 0)) for part in ("prompt_tokens", "response_tokens"))


def _lines(scorer: "Scorer", chunk: Sequence[Prepared]) -> list[dict[str, Any]]:
    usable = [row for row, facts in chunk if isinstance(row, Conversation) and "rejected" not in facts]
    values = dict(zip((row.row for row in usable), scorer.score(usable) if usable else [], strict=True))
    return [{"row": row.row, "digest": fingerprint(row)} | values.get(row.row, {}) for row, _ in chunk]


def _checked_count(settings: ScoreSettings, metric: str) -> int:
    """Counts the rows that a metric has scored, and checks that the source still starts with them."""
    part, count = part_of(settings.out, metric), 0
    part.cut_after(sys.maxsize)  # a line that a kill tore
    source, check = source_rows(vars(settings), None), RowCheck(vars(settings), _ADVICE)
    for line in part:
        check.require_same(next(source, None), line)
        count += 1
    return count


def _warn_of_unused(settings: ScoreSettings, metrics: list[str]) -> None:
    used = {option for metric in metrics for option in METRIC_OPTIONS[metric]}
    for metric, options in METRIC_OPTIONS.items():
        for name in set(options) - used:
            if getattr(settings, name) != ScoreSettings.model_fields[name].default:
                logger.warning("%s has no effect without %s in --metrics.", flag(name), metric)


def _absolute(settings: ScoreSettings) -> dict[str, str]:
    """Makes the source's paths absolute, so that `select` finds the rows from any working directory."""
    paths = {name: expanded(value) for name in ("data", "image_folder") if (value := getattr(settings, name))}
    return {name: str(path.absolute()) for name, path in paths.items() if path.exists()}


def publish(
    folder: ScoreFolder, source: str, metrics: Sequence[str], prepared: Iterable[Prepared]
) -> ScoreResult:
    """Joins the metrics' logs into scores.jsonl. Only a few numbers a row are held, to fit the residuals."""
    parts = {metric: iter(part_of(folder.path, metric)) for metric in metrics}
    # This field shows whether a metric gave a row a value.
    given_by = {metric: "nuclear_norm" if metric == "spectrum" else metric for metric in metrics}
    blank = dict.fromkeys([*_ALWAYS, *given_by.values()])
    rejected, failures = list[Rejected](), Counter[str]()

    def joined(row: Conversation | Rejected, facts: Mapping[str, Any]) -> dict[str, Any]:
        line = {"row": row.row} | blank | dict(facts)
        for metric, part in parts.items():
            values = next(part, {})
            if "failure" in values:
                failures[f"{metric}: {values['failure']}"] += 1
            line |= {name: value for name, value in values.items() if name not in _ONLY_IN_LOGS}
        if "rejected" in facts:
            rejected.append(Rejected(row.row, row.where, facts["rejected"]))
        return line | {"digest": fingerprint(row)}

    draft = StepLog(folder.path / ".joined.jsonl", key="row")
    try:
        folder.write_rows(draft.path.name, (joined(*each) for each in prepared))
        names = [*_ALWAYS[:3], "reward_cut_tokens", *FIELDS]
        table = np.fromiter((tuple(map(line.get, names)) for line in draft), dtype=(float, len(names)))
        columns = dict(zip(names, table.T, strict=True))
        lengths = columns["prompt_tokens"], columns["response_tokens"]
        spectral = SPECTRAL if "spectrum" in metrics else {}
        left = {f"{name}_residual": residuals(columns[name], *lengths) for name in spectral}
        folder.write_rows(
            SCORES, (line | {name: each[at] for name, each in left.items()} for at, line in enumerate(draft))
        )
    finally:
        draft.path.unlink(missing_ok=True)
    if "spectrum" in metrics:
        folder.write_layers()
    folder.note_rejected(rejected)

    scored = len(table) - len(rejected)
    report(source, scored, rejected)
    for failure, count in failures.most_common(5):
        logger.warning("%s got no value for %s.", counted(count, "row"), failure)
    for name, reader in (
        ("cut_tokens", "--max-tokens or the model's context"),
        ("reward_cut_tokens", "the reward model's limit"),
    ):
        if count := int((columns[name] > 0).sum()):
            logger.warning(
                "Cut %s at %s. `%s` in %s says by how much.", counted(count, "row"), reader, name, SCORES
            )
    known = {name: columns[name][~np.isnan(columns[name])] for name in ("response_tokens", *FIELDS)}
    return ScoreResult(
        out=str(folder.path),
        rows=len(table),
        scored=scored,
        rejected=len(rejected),
        cut=int((columns["cut_tokens"] > 0).sum()),
        means={name: math.fsum(values) / len(values) for name, values in known.items() if len(values)},
        missing={metric: scored - len(known[field]) for metric, field in given_by.items()},
    )
