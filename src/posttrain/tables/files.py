"""Choosing the reader for a file, and the files to read from a folder."""

import logging
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.words import some_of
from posttrain.tables.arrow import ARROW_SUFFIXES, read_arrow
from posttrain.tables.delimited import read_delimited
from posttrain.tables.json_rows import read_json
from posttrain.tables.row import Row
from posttrain.tables.saved import saved_shards
from posttrain.tables.splits import Split, choose_split, split_named_in
from posttrain.tables.text import first_lines
from posttrain.tables.workbook import WORKBOOK_SUFFIXES, read_workbook

logger = logging.getLogger(__name__)

WRITTEN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SUFFIXES = {*WRITTEN_SUFFIXES, *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES}
_FORMATS = "JSONL, JSON, CSV, TSV, Parquet, Arrow or Excel"
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def table_suffix(path: Path) -> str | None:
    """Such as ".csv" for `Train.CSV.gz`; None if the name is not a table's."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES else None


def read_file(
    path: Path, split: Split | None, expected: Collection[str], encoding: str | None
) -> Iterator[Row]:
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device. Save the data to a file first.")
    try:
        suffix = table_suffix(path)
        if suffix in ARROW_SUFFIXES:
            yield from read_arrow(path)
            return
        if suffix in WORKBOOK_SUFFIXES:
            yield from read_workbook(path, split, expected)
            return
        start = "".join(first_lines(path, 1, encoding))[:2]
        if start.startswith(("{", "[{")) or start == "[" or "json" in (suffix or ""):
            yield from read_json(path, encoding)
        elif suffix or path.suffix.lower() in ("", ".txt", ".gz"):
            yield from read_delimited(path, expected, encoding)
        else:
            raise UserError(f"{path}: cannot read {path.suffix} files. Save the data as {_FORMATS}.")
    except (EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Download or export it again.") from None


def files_in(folder: Path, split: Split | None) -> list[Path]:
    """The folder's table files in name order; only those of `split` if their names tell splits apart."""
    if saved := saved_shards(folder, split):
        return saved
    parts: dict[str | None, list[Path]] = {}
    for path in _tables_in(folder):
        parts.setdefault(split_named_in(str(path.relative_to(folder))), []).append(path)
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


def _tables_in(folder: Path) -> list[Path]:
    """Workbooks and Arrow files count only if nothing else does: beside a table they are notes or caches."""
    tables: list[Path] = []
    lesser: list[Path] = []
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in path.relative_to(folder).parts)
        if (
            (suffix := table_suffix(path))
            and path.is_file()
            and not hidden
            and path.name not in _METADATA_FILES
        ):
            (tables if suffix in WRITTEN_SUFFIXES else lesser).append(path)
    if tables and lesser:
        logger.warning("%s: leaving out %s. Name such a file to read it.", folder, _listed(lesser, folder))
    return tables or lesser


def _listed(paths: list[Path], folder: Path) -> str:
    return some_of([str(path.relative_to(folder)) for path in paths], ", ", 6)
