"""Deciding whether a source is a file, a folder, a Hub data set or a mistyped path."""

import difflib
from collections.abc import Collection, Iterator
from pathlib import Path

from posttrain.core.decoding import codec_named
from posttrain.core.errors import UserError
from posttrain.core.paths import expanded
from posttrain.tables.files import files_in, read_file, table_suffix
from posttrain.tables.hub import HUB_ID, HUB_PREFIX, read_hub
from posttrain.tables.row import Row
from posttrain.tables.splits import Split


def read_rows(
    source: str | Path,
    *,
    split: Split | None = None,
    expected: Collection[str] = (),
    encoding: str | None = None,
) -> Iterator[Row]:
    """Stream the rows of a file, a folder or a Hub data set. There is at least one, or an error.

    `split` picks the part of a source that has several and names none. `expected` holds column names
    that the caller looks for; they tell a CSV header from a title above it. `encoding` is that of text
    files whose bytes do not tell it.
    """
    if encoding is not None:
        codec_named(encoding)
    try:
        rows = _rows(str(source), split, expected, encoding)
        first = next(rows, None)
        if first is None:
            raise UserError(f"{source} has no rows. Check that it was saved or downloaded in full.")
        yield first
        yield from rows
    except OSError as error:
        raise UserError(f"{error.filename or source} cannot be read: {error.strerror or error}.") from None


def _rows(source: str, split: Split | None, expected: Collection[str], encoding: str | None) -> Iterator[Row]:
    if not source.strip():
        raise UserError("The data source is empty. Name a file, a folder or a Hub data set.")
    path = expanded(source)
    if path.exists():
        for file in files_in(path, split) if path.is_dir() else [path]:
            yield from read_file(file, split, expected, encoding)
    elif source.startswith(HUB_PREFIX):
        yield from read_hub(source, split)
    else:
        nearest = _nearest(path)
        could_be_id = HUB_ID.fullmatch(source) and not table_suffix(path)
        if could_be_id and not nearest and not path.parent.is_dir():
            yield from read_hub(source, split)
            return
        advice = f" Did you mean {nearest}?" if nearest else ""
        if could_be_id:
            advice += f" For the Hub data set, write {HUB_PREFIX}{source}."
        elif not path.suffix and not nearest:
            advice += " A Hub data set is written OWNER/NAME."
        raise UserError(f"{source}: no such file or folder.{advice}")


def _nearest(path: Path) -> Path | None:
    """The existing path that is closest to this one, step by step."""
    found = Path()
    for part in path.parts:
        if not (found / part).exists():
            names = {entry.name.lower(): entry.name for entry in found.glob("*")}
            close = difflib.get_close_matches(part.lower(), names, n=1)
            if not close:
                return None
            part = names[close[0]]
        found /= part
    return found
