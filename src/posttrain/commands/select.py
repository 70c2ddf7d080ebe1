"""`posttrain select`: chooses the best rows by a score, within a budget, and writes them unchanged."""

import difflib
import hashlib
import itertools
import logging
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from posttrain.config.base import Settings, command
from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import destination, expanded
from posttrain.core.text import counted
from posttrain.data import Conversation
from posttrain.data.messages import images_in
from posttrain.selection.store import FIELDS, SCORES, SIMILARITIES, RowCheck, StoredScores, source_rows
from posttrain.tables import Row, own_suffix, read_rows, write_rows
from posttrain.tables.source import table_suffix

logger = logging.getLogger(__name__)

BASELINES = ("random", "length")
_AIMED = ("similarity", "reward_std", "pass_rate")
_NEEDS = {"similarity": "--target", "diversity": "--metrics gradient", "pass_rate": "--metrics pass_rate"}
_SOUND = ("ifd", "effective_rank_residual")

ScoreLine = dict[str, Any]


class SelectSettings(Settings):
    folder: str = Field(min_length=1)
    """The --out folder of `posttrain score`."""
    out: str = Field(min_length=1)
    """The file to write. Its ending gives the format; in the source's own, rows are copied unchanged."""
    by: str | None = None
    """A field of scores.jsonl, `diversity`, `distinct`, `random` or `length`. Default: the first that the
    folder has of similarity, reward_std, pass_rate, ifd and effective_rank_residual."""
    rows: int | None = Field(default=None, ge=1, le=sys.maxsize)
    """The budget, in rows."""
    tokens: int | None = Field(default=None, ge=1, le=sys.maxsize)
    """The budget, in tokens of prompts and responses as they were scored."""
    reverse: bool = False
    """Take the worst, to see what a score dislikes."""
    seed: int = Field(default=0, ge=0, le=2**64 - 1)
    """For `random`, and for ties."""
    data: str | None = Field(default=None, min_length=1)
    """The source that was scored, if it has moved."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.rows is None) == (self.tokens is None):
            raise ValueError("Give one budget: --rows or --tokens.")
        return self


@dataclass(frozen=True)
class SelectResult:
    out: str
    by: str
    rows: int
    tokens: int
    scored: int
    selected: list[int]
    """The rows' numbers in the source, best first."""
    target: str | None = None
    """The file that the rows are like, if they were chosen by similarity."""

    def __str__(self) -> str:
        by = f"{self.by} to {self.target}" if self.target else self.by
        return (
            f"Chose {self.rows:,} of {self.scored:,} rows by {by}, with {self.tokens:,} tokens. They "
            f"are in {self.out}, in that order."
        )


@command(SelectSettings, positional="folder")
def select(settings: SelectSettings) -> SelectResult:
    """Write the rows that a score ranks best, within a budget."""
    scores, out = StoredScores.read(settings.folder), expanded(settings.out)
    by = settings.by or default_field(scores)
    order, again = itertools.tee(ranked(scores, by, settings.seed, reverse=settings.reverse))
    budget = settings.rows or settings.tokens
    assert budget is not None  # The settings require one of the two.
    chosen = within_budget(order, budget, in_tokens=settings.rows is None)
    conversations = originals(scores, chosen, settings.data)
    rows = [each.source for each in conversations if each.source]
    source = expanded(settings.data or scores.settings["data"]).resolve()
    if out.resolve().is_relative_to(source):
        raise UserError(f"--out {out} is part of the data. Name another file.")
    if out.suffix and not table_suffix(out):
        raise UserError(
            f"--out {out} names no format that rows are written in. End it in {own_suffix(rows[0])}."
        )
    is_ours = partial(is_selection, scores=scores, order=again, data=settings.data)
    inputs = [scores.settings["data"], scores.folder / SCORES]
    replaces = destination("--out", settings.out, "a selection", is_ours, inputs).exists()
    write(rows, out)
    if replaces:
        logger.warning("Replaced the file that was at %s.", out)

    has_paths = any(
        isinstance(image.source, Path) for each in conversations for image in images_in(each.messages)
    )
    if has_paths and rows[0].file and rows[0].file.parent.resolve() != out.parent.resolve():
        folder = scores.settings.get("image_folder") or rows[0].file.parent
        logger.warning(
            "Image paths are copied as they are. If they are relative, read %s with --image-folder %s.",
            out,
            folder,
        )
    if cut := sum(bool(line.get("cut_tokens")) for line in chosen):
        logger.warning(
            "%d of the rows were scored and counted only up to --max-tokens. They are written whole.", cut
        )
    if by in ("pass_rate", "reward_std") and (idle := sum(_teaches_nothing(line, by) for line in chosen)):
        logger.warning(
            f"The responses to {idle:,} of the chosen problems were all alike, which teaches nothing."
        )
    tokens = sum(map(tokens_of, chosen))
    selected = [line["row"] for line in chosen]
    target = scores.settings.get("target") if by == "similarity" else None
    return SelectResult(str(out), by, len(chosen), tokens, len(scores.rows), selected, target)


def _teaches_nothing(line: ScoreLine, by: str) -> bool:
    return line[by] in ((0, 1) if by == "pass_rate" else (0,))


def available(scores: StoredScores) -> list[str]:
    repeats = len({line.get("digest") for line in scores.rows}) < len(scores.rows)
    of_sets = ["distinct"] * repeats + ["diversity"] * scores.has_metric("gradient")
    return [*BASELINES, *of_sets, *filter(scores.has, FIELDS)]


def default_field(scores: StoredScores) -> str:
    """Prefers what did at least as well as random in our studies, and warns if the folder has none of it."""
    choices = available(scores)
    if scores.has_metric("gradient") and not {*_AIMED, *_SOUND} & {*choices}:
        return "distinct"  # By diversity, our study did worse than at random.
    field = next(
        (each for each in (*_AIMED, *_SOUND, "effective_rank", *FIELDS) if each in choices), "random"
    )
    if field not in (*_AIMED, *_SOUND, "random"):
        logger.warning(
            "Choosing by %s, as the folder has neither %s. No other score did as well in our study.",
            field,
            " nor ".join(_SOUND),
        )
    return field


def tokens_of(line: ScoreLine) -> int:
    return int(line["prompt_tokens"] + line["response_tokens"])


def ranked(scores: StoredScores, by: str, seed: int = 0, *, reverse: bool = False) -> Iterator[ScoreLine]:
    """Gives the lines best first, with ties in a random order. A row without a value is left out."""
    if by not in (choices := available(scores)) and by != "distinct":
        similar = [] if by in (*FIELDS, "diversity") else difflib.get_close_matches(by, choices, 1)
        nearest = f" Did you mean {similar[0]}?" if similar else ""
        nearest = f" Score it with {_NEEDS[by]}." if by in _NEEDS else nearest
        raise UserError(
            f"{scores.folder} has no {by} values to choose by.{nearest} It has {', '.join(choices)}."
        )
    if reverse and by in ("distinct", "diversity"):
        raise UserError(f"--by {by} ranks a row by the others that are chosen, so it has no --reverse.")
    values = _values(scores, by, reverse)
    shuffled = np.random.default_rng(seed).permutation(len(values))
    order = np.lexsort((shuffled, values if reverse else -values))[: np.isfinite(values).sum()]
    places: Iterable[int] = range(len(order))
    if by == "distinct":
        places = np.sort(
            np.unique([str(scores.rows[at].get("digest")) for at in order], return_index=True)[1]
        )
    elif by == "diversity" or (by == "similarity" and not reverse):
        from posttrain.selection import ordering  # SciPy is slow to import.

        array, rows = scores.array("gradient" if by == "diversity" else SIMILARITIES)
        is_set = by == "diversity"
        places = (
            ordering.most_diverse(array, rows[order], seed)
            if is_set
            else ordering.in_turn(array[rows[order]])
        )
    return (scores.rows[order[place]] for place in places)


def _values(scores: StoredScores, by: str, reverse: bool) -> NDArray[np.float64]:
    """Returns a number for each row that is higher for a better one, and NaN for one that is left out."""
    if by in ("random", "distinct"):
        return np.zeros(len(scores.rows))
    if by == "diversity":
        vectors, rows = scores.array("gradient")
        values = np.where(vectors.any(axis=1), 0.0, np.nan)[rows]
    else:
        values = scores.column("response_tokens" if by == "length" else by)
    if missing := int(np.isnan(values).sum()):
        logger.warning("Left out %s with no %s value.", counted(missing, "row"), by)
    if by == "ifd" and not reverse and (over := int((values > 1).sum())):
        logger.warning(
            "Left out %s with an IFD over 1, where the instruction does not help.", counted(over, "row")
        )
        values[values > 1] = np.nan
    if by == "ifd":
        values[values > 1] = -values[values > 1]  # the worst of all
    if by == "pass_rate":  # RL learns from the differences within a group, which are largest at a half.
        return values * (1 - values)
    return -values if FIELDS.get(by) == "low" else values


def within_budget(lines: Iterable[ScoreLine], budget: int, *, in_tokens: bool) -> list[ScoreLine]:
    """Stops at the first row that does not fit, since filling what is left would favour short rows."""
    chosen, spent = list[ScoreLine](), 0
    for line in lines:
        if (spent := spent + (tokens_of(line) if in_tokens else 1)) > budget:
            break
        chosen.append(line)
    if not chosen:
        raise UserError(
            f"The best row alone has {spent:,} tokens. Raise --tokens." if spent else "No row can be chosen."
        )
    if spent < budget:
        logger.warning(
            "The budget is more than there is: every row that could be chosen is taken, %d in all.",
            len(chosen),
        )
    return chosen


def originals(
    scores: StoredScores, chosen: Sequence[ScoreLine], data: str | None = None
) -> list[Conversation]:
    """The chosen rows as they stand in the source, which `data` names if it has moved."""
    settings = scores.settings | ({"data": data} if data else {})
    wanted = {line["row"] for line in chosen}
    found = {row.row: row for row in source_rows(settings, max(wanted) + 1) if row.row in wanted}
    check = RowCheck(settings, "Name the scored file with --data, or score it again.")
    for line in chosen:
        check.require_same(found.get(line["row"]), line)
    return [row for line in chosen if isinstance(row := found[line["row"]], Conversation)]


def write(chosen: Sequence[Row], path: Path) -> None:
    """Writes the rows, and a hidden file beside them with their digest, which `is_selection` checks."""
    write_rows(chosen, path)
    with explaining_storage_errors(f"write {_receipt(path)}"):
        durable.write_bytes(_receipt(path), _digest(path))


def is_selection(path: Path, scores: StoredScores, order: Iterable[ScoreLine], data: str | None) -> bool:
    """Whether the file is as `write` left it, or else holds just the best rows of `order`.

    The second finds a selection that was copied without its digest, or written before there were any.
    """
    if _receipt(path).is_file() and _receipt(path).read_bytes() == _digest(path):
        return True
    try:
        found = [repr(row.values) for row in itertools.islice(read_rows(path), len(scores.rows) + 1)]
        first = list(itertools.islice(order, len(found)))
        best = [each.source for each in originals(scores, first, data) if each.source]
        with tempfile.TemporaryDirectory() as folder:  # another format may change the values' types
            write_rows(best, copy := Path(folder, path.name))
            return found == [repr(row.values) for row in read_rows(copy)]
    except UserError:
        return False


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.posttrain")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
