"""Choosing the reader for a file, and the files to read from a folder."""

import logging
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.words import some_of
from posttrain.tables.delimited import read_delimited
from posttrain.tables.json_rows import read_json
from posttrain.tables.parquet import read_parquet
from posttrain.tables.row import Row
from posttrain.tables.splits import Split, choose_split, split_named_in
from posttrain.tables.text import first_lines

logger = logging.getLogger(__name__)

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_FORMATS = "JSONL, JSON, CSV, TSV or Parquet"
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def table_suffix(path: Path) -> str | None:
    """Such as ".csv" for `Train.CSV.gz`; None if the name is not a table's."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES else None


def read_file(path: Path, expected: Collection[str]) -> Iterator[Row]:
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device. Save the data to a file first.")
    try:
        suffix = table_suffix(path)
        if suffix == ".parquet":
            yield from read_parquet(path)
            return
        start = "".join(first_lines(path, 1))
        if start.startswith(("{", "[{")) or start == "[" or "json" in (suffix or ""):
            yield from read_json(path)
        elif suffix or path.suffix.lower() in ("", ".txt", ".gz"):
            yield from read_delimited(path, expected)
        else:
            raise UserError(f"{path}: cannot read {path.suffix} files. Save the data as {_FORMATS}.")
    except (EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Download or export it again.") from None


def files_in(folder: Path, split: Split | None) -> list[Path]:
    """The folder's table files in name order; only those of `split` if their names tell splits apart."""
    parts: dict[str | None, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        hidden = any(part.startswith((".", "__MACOSX")) for part in inside.parts)
        if table_suffix(path) and path.is_file() and not hidden and path.name not in _METADATA_FILES:
            parts.setdefault(split_named_in(str(inside)), []).append(path)
    if not parts:
        raise UserError(f"{folder} holds no {_FORMATS} files. Export the data in one of those formats.")

    files = parts.pop(None, [])
    if parts:
        name = choose_split([name for name in parts if name], split)
        if name is None:
            found = _listed([paths[0] for paths in parts.values()], folder)
            trouble = f"has no {split} files" if split else "holds several splits"
            raise UserError(f"{folder} {trouble} (found {found}). Name the file to read.")
        if files:
            logger.warning(
                "%s: reading the %s files, and leaving out %s.", folder, name, _listed(files, folder)
            )
        files = parts[name]

    if len({table_suffix(path) for path in files}) > 1:
        raise UserError(
            f"{folder} holds tables in several formats ({_listed(files, folder)}), "
            "which may be copies of one another. Name the file to read."
        )
    if len({re.sub(r"\d+", "", str(path)) for path in files}) > 1:  # numbered shards need no remark
        logger.warning("%s: reading %s as one table.", folder, _listed(files, folder))
    return files


def _listed(paths: list[Path], folder: Path) -> str:
    return some_of([str(path.relative_to(folder)) for path in paths], ", ", 6)
