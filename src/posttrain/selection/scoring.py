"""The work of `score`: runs each metric on the rows that it has not reached, and joins their results."""

import hashlib
import itertools
import logging
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from posttrain.config.base import defaults_of, flag, with_defaults
from posttrain.config.task import GYM_REWARD
from posttrain.core import limits, progress
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.interrupts import deferred_interrupt
from posttrain.core.text import counted
from posttrain.data import Conversation, Conversations, Notes, Problems, Reading, Rejected, UnusableRow
from posttrain.data.rejected import report
from posttrain.distributed import RANK_ZERO, RankZeroResource, current_group, was_launched
from posttrain.runs.output import StepLog
from posttrain.runs.prompting import as_trained
from posttrain.selection.settings import METRIC_OPTIONS, ScoreSettings
from posttrain.selection.store import (
    FIELDS,
    SCORES,
    SPECTRAL,
    VECTOR_METRICS,
    RowCheck,
    ScoreFolder,
    Vectors,
    fingerprint,
    part_of,
    residuals,
    source_rows,
)

if TYPE_CHECKING:
    from posttrain.selection.scorers import Scorer, Scorers

logger = logging.getLogger(__name__)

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
    "target",
    "reward",
    "reward_timeout",
)
_ADVICE = "Use the same --data, or another --out."
_ROWS_PER_PROCESS = 8
"""The rows that each of several processes scores at a time, so that long and short rows even out."""
_MOSTLY_CUT_OFF = 0.25
_ALWAYS = ("prompt_tokens", "response_tokens", "cut_tokens", "loss", *SPECTRAL)
_ONLY_IN_LOGS = ("layers", "reply", "failure", "vector")

Prepared = tuple[Conversation | Rejected, dict[str, int | str]]
"""A row with its token counts, or with the reason why it is `rejected`."""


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
    settings = _completed(settings, started, fixed)
    metrics = [metric for metric in METRIC_OPTIONS if metric in (*started, *settings.metrics)]
    _check_metrics(settings, metrics)
    reading = Reading.of(vars(settings))
    if "pass_rate" in metrics:
        layout = Problems(settings.data, "train", reading, need_answers=not settings.reward).layout
        settings = with_defaults(settings, layout.defaults)
    else:
        layout = Conversations(settings.data, "train", reading).layout
    digests = [fingerprint(row) for row in source_rows(vars(settings), settings.limit)]
    if not any(digests):
        unread = [row for row in source_rows(vars(settings), settings.limit) if isinstance(row, Rejected)]
        report(settings.data, 0, unread)
    target = _read_target(settings.target, reading) if settings.target else []

    from posttrain.selection.scorers import Scorers  # takes seconds, for torch

    with ExitStack() as cleanup:
        scorers = Scorers(settings, layout.formatted, cleanup)
        if scorers.template.shows_date:
            settings = with_defaults(settings, {"template_date": scorers.template.today.isoformat()})
        fingerprints = scorers.fingerprints()
        group.require_same(fingerprints | {"--data": hashlib.sha256(repr(digests).encode()).hexdigest()})
        free = {option for options in METRIC_OPTIONS.values() for option in options} - fixed
        may_change = {*_MAY_CHANGE, *free, *(["model"] if "--model" in fingerprints else [])}
        saved, defaults = (
            settings.model_dump() | {"metrics": metrics} | _absolute(settings),
            defaults_of(settings),
        )
        with group.delegate(
            lambda: ScoreFolder.open(out, saved, fingerprints, may_change, "score", defaults=defaults)
        ) as folder:
            done = group.on_rank_zero(
                lambda: {metric: _checked_count(settings, metric) for metric in metrics}
            )
            # A fault in the target is found before the long work.
            aims = scorers.target_vectors(_aiming_metric(metrics), target) if target else None
            for metric in (metric for metric in settings.metrics if done[metric] < len(digests)):
                with progress.task(f"Loading the model for {metric}"):
                    scorer = scorers.load(metric)
                waiting = _prepared(scorers, done[metric], len(digests))
                with progress.task(f"Scoring {metric}", total=len(digests), done=done[metric]) as task:
                    _score_rows(folder, metric, scorer, waiting, task)
            every_row = _prepared(scorers, 0, max(len(digests), *done.values()), Notes())
            return folder.do(lambda held: publish(held, settings.data, metrics, every_row, aims))


def _completed(settings: ScoreSettings, started: Sequence[str], fixed: set[str]) -> ScoreSettings:
    """Fills in what was not given from the folder, and adds the metric that a target needs."""
    stored = current_group().on_rank_zero(lambda: ScoreFolder.stored_settings(settings.out))
    kept = {name: stored[name] for name in {*fixed, "target"} & stored.keys()}
    settings = with_defaults(
        settings, {name: tuple(v) if isinstance(v, list) else v for name, v in kept.items()}
    )
    if settings.target and not {*settings.metrics} & {*VECTOR_METRICS}:
        settings = settings.model_copy(update={"metrics": (*settings.metrics, _aiming_metric(started))})
    return as_trained(settings, settings.model, settings.data, "train", stored)


def _aiming_metric(metrics: Sequence[str]) -> str:
    return "gradient" if "gradient" in metrics else "hidden"


def _read_target(source: str, reading: Reading) -> list[Conversation]:
    rows = list(itertools.islice(Conversations(source, "train", reading), limits.MAX_TARGET_ROWS + 1))
    if len(rows) > limits.MAX_TARGET_ROWS:
        raise UserError(
            f"--target {source} has over {limits.MAX_TARGET_ROWS:,} rows. A dozen is often enough."
        )
    usable = [row for row in rows if isinstance(row, Conversation)]
    report(source, len(usable), [row for row in rows if isinstance(row, Rejected)])
    return usable


def _prepared(scorers: "Scorers", start: int, end: int, notes: Notes | None = None) -> Iterator[Prepared]:
    for row in itertools.islice(source_rows(vars(scorers.settings), end), start, None):
        try:
            if isinstance(row, Rejected):
                raise UnusableRow(row.reason)
            lengths, losses = scorers.lengths(row)
        except UnusableRow as reason:
            yield row, {"rejected": str(reason)}
            continue
        if notes:
            notes.add(row.where, losses, row.unused_columns)
        yield row, {**lengths}
    if notes:
        notes.warn(scorers.settings.data)


def _score_rows(
    folder: RankZeroResource[ScoreFolder],
    metric: str,
    scorer: "Scorer",
    waiting: Iterator[Prepared],
    task: progress.ProgressTask,
) -> None:
    group = folder.group
    processes = group.size if scorer.done_by == "each" else 1
    each_takes = max(scorer.rows_at_once, _ROWS_PER_PROCESS if processes > 1 else 1)
    with deferred_interrupt(launched=was_launched()) as interrupt:
        while chunk := list(itertools.islice(waiting, processes * each_takes)):
            ranks = group.partition([*map(_length, chunk)]) if processes > 1 else [RANK_ZERO] * len(chunk)
            if scorer.done_by == "all":
                lines = _lines(scorer, chunk)
            else:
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


def _check_metrics(settings: ScoreSettings, metrics: list[str]) -> None:
    if "reward" in settings.metrics and not settings.reward_model:
        raise UserError("The reward metric needs --reward-model, a sequence-classification model.")
    if "pass_rate" in metrics and len(metrics) > 1:
        raise UserError(
            "pass_rate scores problems, and the other metrics and --target score conversations. Give it an "
            "--out of its own."
        )
    used = {option for metric in metrics for option in METRIC_OPTIONS[metric]}
    for name, metric in {name: each for each, names in METRIC_OPTIONS.items() for name in names}.items():
        if name not in used and getattr(settings, name) not in (
            ScoreSettings.model_fields[name].default,
            (GYM_REWARD,),
        ):
            logger.warning("%s has no effect without %s in --metrics.", flag(name), metric)


def _absolute(settings: ScoreSettings) -> dict[str, str]:
    """Makes the source's paths absolute, so that `select` finds the rows from any working directory."""
    paths = {
        name: expanded(value)
        for name in ("data", "image_folder", "target")
        if (value := getattr(settings, name))
    }
    return {name: str(path.absolute()) for name, path in paths.items() if path.exists()}


def publish(
    folder: ScoreFolder,
    source: str,
    metrics: Sequence[str],
    prepared: Iterable[Prepared],
    aims: Vectors | None,
) -> ScoreResult:
    """Joins the metrics' logs into scores.jsonl. Only a few numbers a row are held, to fit the residuals.

    `aims` are the vectors of the target's rows.
    """
    parts = {metric: iter(part_of(folder.path, metric)) for metric in metrics}
    # This field shows whether a metric gave a row a value.
    given_by = {metric: "nuclear_norm" if metric == "spectrum" else metric for metric in metrics}
    given_by = {metric: field for metric, field in given_by.items() if metric not in VECTOR_METRICS}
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
        names = [*_ALWAYS[:3], "reward_cut_tokens", "cut_off", *FIELDS]
        table = np.fromiter((tuple(map(line.get, names)) for line in draft), dtype=(float, len(names)))
        columns = dict(zip(names, table.T, strict=True))
        lengths = columns["prompt_tokens"], columns["response_tokens"]
        spectral = SPECTRAL if "spectrum" in metrics else {}
        left = {f"{name}_residual": residuals(columns[name], *lengths) for name in spectral}
        vectors = {each: folder.write_vectors(each, len(table)) for each in VECTOR_METRICS if each in metrics}
        if aims is not None:
            left["similarity"] = folder.write_similarities(vectors[_aiming_metric(metrics)], aims)
            columns["similarity"] = left["similarity"]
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
    if len(known["reward_std"]):  # A reward needs no gold answers.
        given_by["pass_rate"] = "reward_std"
    if "pass_rate" in metrics and (cut_off := np.nanmean(columns["cut_off"])) > _MOSTLY_CUT_OFF:
        logger.warning(f"{cut_off:.0%} of the responses were cut off. Try a higher --max-new-tokens.")
    return ScoreResult(
        out=str(folder.path),
        rows=len(table),
        scored=scored,
        rejected=len(rejected),
        cut=int((columns["cut_tokens"] > 0).sum()),
        means={name: math.fsum(values) / len(values) for name, values in known.items() if len(values)},
        missing={metric: scored - len(known[field]) for metric, field in given_by.items()}
        | {metric: scored - int(each.any(axis=1).sum()) for metric, each in vectors.items()},
    )
