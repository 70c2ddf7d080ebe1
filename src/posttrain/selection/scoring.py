"""The rows to score, read afresh for each pass, so that none need be held.

Scores the rows that each metric has not reached yet.
"""

import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from posttrain.config.base import defaults_of, flag, with_defaults
from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.files import expanded
from posttrain.core.interrupts import deferred_interrupt
from posttrain.data import Conversation, Conversations, Notes, Reading, Rejected, UnusableRow
from posttrain.data.rejected import report
from posttrain.distributed import RANK_ZERO, RankZeroResource, current_group, was_launched
from posttrain.runs.prompting import as_trained
from posttrain.selection.publishing import ScoreResult, publish
from posttrain.selection.rows import RowCheck, fingerprint, read
from posttrain.selection.settings import METRIC_OPTIONS, ScoreSettings
from posttrain.selection.store import ScoreFolder, part_of

if TYPE_CHECKING:
    from posttrain.selection.scorers import Scorer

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
)
_ADVICE = "Use the same --data, or another --out."
_ROWS_BETWEEN_MEETINGS = 8  # for each of several processes, so that long and short rows even out

Prepared = tuple[Conversation | Rejected, dict[str, int | str]]


def score_into_folder(settings: ScoreSettings) -> ScoreResult:
    group, out = current_group(), settings.out
    started = group.on_rank_zero(
        lambda: [each for each in METRIC_OPTIONS if not part_of(out, each).is_empty()]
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
        for row in itertools.islice(read(vars(settings), end), start, None):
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
            # An endpoint does the work itself, and its replies are cached in the leader's folder.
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
    each_takes = max(scorer.rows_at_once, _ROWS_BETWEEN_MEETINGS if processes > 1 else 1)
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
    """The rows that a metric has scored, which must still be the source's first."""
    part, count = part_of(settings.out, metric), 0
    part.cut_after(sys.maxsize)  # a line that a kill tore
    source, check = read(vars(settings), None), RowCheck(vars(settings), _ADVICE)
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
    """So that `select` finds the rows from any working directory."""
    paths = {name: expanded(value) for name in ("data", "image_folder") if (value := getattr(settings, name))}
    return {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
