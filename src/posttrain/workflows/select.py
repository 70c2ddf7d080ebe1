"""`posttrain select`: the best rows by a score, written as they were read."""

import logging
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from posttrain.core.errors import UserError
from posttrain.core.outputs import destination
from posttrain.core.paths import expanded
from posttrain.core.settings import Settings, command
from posttrain.data.messages import pictures_in
from posttrain.quality import selection
from posttrain.quality.store import SCORES, Scores
from posttrain.tables import own_suffix
from posttrain.tables.files import table_suffix

logger = logging.getLogger(__name__)


class SelectSettings(Settings):
    folder: str = Field(min_length=1)
    """The --out folder of `posttrain score`."""
    out: str = Field(min_length=1)
    """The file to write. Its ending gives the format; in the source's own, rows are copied unchanged."""
    by: str | None = None
    """A field of scores.jsonl, or `random` or `length`. Default: ifd, or else effective_rank_residual."""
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

    def __str__(self) -> str:
        return (
            f"Chose {self.rows:,} of {self.scored:,} rows by {self.by}, with {self.tokens:,} tokens. They "
            f"are in {self.out}, in that order."
        )


@command(SelectSettings, positional="folder")
def select(settings: SelectSettings) -> SelectResult:
    """Write the rows that a score ranks best, within a budget."""
    scores, out = Scores.read(settings.folder), expanded(settings.out)
    by = settings.by or selection.default_field(scores)
    order = selection.ranked(scores, by, settings.seed, reverse=settings.reverse)
    chosen = selection.within_budget(order, settings.rows, settings.tokens)
    conversations = selection.originals(scores, chosen, settings.data)
    rows = [each.source for each in conversations if each.source]
    source = expanded(settings.data or scores.settings["data"]).resolve()
    if out.resolve().is_relative_to(source):
        raise UserError(f"--out {out} is part of the data. Name another file.")
    if out.suffix and not table_suffix(out):
        raise UserError(
            f"--out {out} names no format that rows are written in. End it in {own_suffix(rows[0])}."
        )
    is_ours = partial(selection.is_selection, scores=scores, order=order, data=settings.data)
    inputs = [scores.settings["data"], scores.folder / SCORES]
    replaces = destination("--out", settings.out, "a selection", is_ours, inputs).exists()
    selection.write(rows, out)
    if replaces:
        logger.warning("Replaced the file that was at %s.", out)

    has_paths = any(
        isinstance(picture.source, Path) for each in conversations for picture in pictures_in(each.messages)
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
    tokens = sum(map(selection.tokens_of, chosen))
    return SelectResult(str(out), by, len(chosen), tokens, len(scores.rows), [line["row"] for line in chosen])
