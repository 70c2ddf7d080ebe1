"""Scores the rows that each metric has not reached yet."""

import itertools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.core.settings import flag, with_defaults
from posttrain.data import Conversation, Conversations, Reading, Rejected, UnusableRow
from posttrain.data.rejected import report
from posttrain.quality import rows
from posttrain.quality.publishing import ScoreResult, publish
from posttrain.quality.store import ScoreFolder, part_of
from posttrain.settings.score import METRIC_OPTIONS, ScoreSettings

logger = logging.getLogger(__name__)

_MAY_CHANGE = (
    "data",
    "device",
    "trust_remote_code",
    "image_folder",
    "metrics",
    "limit",
    "judge_url",
    "judge_timeout",
)
_ADVICE = "Use the same --data, or another --out."


def score_into_folder(settings: ScoreSettings) -> ScoreResult:
    started = [metric for metric in METRIC_OPTIONS if not part_of(settings.out, metric).is_empty()]
    fixed = {option for metric in started for option in METRIC_OPTIONS[metric]}
    stored = ScoreFolder.stored_settings(settings.out)
    settings = with_defaults(settings, {name: stored[name] for name in fixed & stored.keys()})
    if "reward" in settings.metrics and not settings.reward_model:
        raise UserError("The reward metric needs --reward-model, a sequence-classification model.")
    data = Conversations(settings.data, "train", Reading.of(vars(settings)))
    unread = [row if isinstance(row, Rejected) else None for row in itertools.islice(data, settings.limit)]
    if all(unread):
        report(settings.data, 0, [row for row in unread if row])

    from posttrain.quality.scorers import Scorers  # takes seconds, for torch

    scorers = Scorers(settings, spaced=data.layout.formatted)
    free = {option for options in METRIC_OPTIONS.values() for option in options} - fixed
    metrics = [metric for metric in METRIC_OPTIONS if metric in (*started, *settings.metrics)]
    _warn_of_unused(settings, metrics)
    weights = {"--model": digest} if (digest := scorers.source.fingerprint()) else {}
    saved = settings.model_dump() | {"metrics": metrics} | _absolute(settings)

    def prepared(start: int, end: int) -> Iterator[tuple[Conversation | Rejected, dict[str, int | str]]]:
        for row in itertools.islice(rows.read(vars(settings), end), start, None):
            try:
                if isinstance(row, Rejected):
                    raise UnusableRow(row.reason)
                text = scorers.template.transcript(row, settings.max_tokens)
                yield (
                    row,
                    {
                        "prompt_tokens": len(text) - text.trained_tokens,
                        "response_tokens": text.trained_tokens,
                        "cut_tokens": text.cut,
                    },
                )
            except UnusableRow as reason:
                yield row, {"rejected": str(reason)}

    with ScoreFolder.open(
        settings.out, saved, weights, {*_MAY_CHANGE, *free, *(["model"] if weights else [])}, "score"
    ) as folder:
        done = {metric: _checked_count(settings, metric) for metric in metrics}
        for metric in (metric for metric in settings.metrics if done[metric] < len(unread)):
            with progress.task(f"Loading the model for {metric}"):
                scorer = scorers.load(metric)
            waiting = prepared(done[metric], len(unread))
            with progress.task(f"Scoring {metric}", total=len(unread), done=done[metric]) as task:
                while chunk := list(itertools.islice(waiting, scorer.rows_at_once)):
                    usable = [
                        row
                        for row, facts in chunk
                        if isinstance(row, Conversation) and "rejected" not in facts
                    ]
                    values = dict(
                        zip((row.row for row in usable), scorer.score(usable) if usable else [], strict=True)
                    )
                    lines = (
                        {"row": row.row, "digest": rows.fingerprint(row)} | values.get(row.row, {})
                        for row, _ in chunk
                    )
                    folder.append(metric, lines)
                    task.advance(len(chunk))
        return publish(folder, settings.data, metrics, prepared(0, max(len(unread), *done.values())))


def _checked_count(settings: ScoreSettings, metric: str) -> int:
    """The rows that a metric has scored, which must still be the source's first."""
    part, count = part_of(settings.out, metric), 0
    part.cut_after(sys.maxsize)  # a line that a kill tore
    source = rows.read(vars(settings), None)
    for line in part:
        rows.require_same(next(source, None), line, settings.data, _ADVICE)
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
    paths = {
        name: Path(value).expanduser()
        for name in ("data", "image_folder")
        if (value := getattr(settings, name))
    }
    return {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
