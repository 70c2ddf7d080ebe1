"""Finds what a source names, be it a file, a folder, a Hub data set or an object, and streams its rows.

To add a file format, add its suffix to `_SUFFIXES` and its reader to `_read_file`.
"""

import difflib
import importlib
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from posttrain.core import objects
from posttrain.core.errors import UserError
from posttrain.core.files import codec_named, expanded
from posttrain.core.text import counted, some_of
from posttrain.tables.arrow import ARROW_SUFFIXES, read_arrow
from posttrain.tables.in_memory import read_object
from posttrain.tables.json_rows import read_json
from posttrain.tables.row import Row
from posttrain.tables.splits import SPLIT_NAMES, Split, choose_split, split_named_in
from posttrain.tables.spreadsheets import WORKBOOK_SUFFIXES, read_delimited, read_workbook
from posttrain.tables.text import first_lines

logger = logging.getLogger(__name__)


WRITTEN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SUFFIXES = {*WRITTEN_SUFFIXES, *ARROW_SUFFIXES, *WORKBOOK_SUFFIXES}
_FORMATS = "JSONL, JSON, CSV, TSV, Parquet, Arrow or Excel"
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_PREFIX = "hf:"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:/]*))?(?::([^:/]+))?")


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
    if objects.is_object(source):
        yield from read_object(objects.named(source), source, split)
        return
    path = expanded(source)
    if path.exists():
        for file in _files_in(path, split) if path.is_dir() else [path]:
            yield from _read_file(file, split, expected, encoding)
        return
    nearest = _nearest(path)
    could_be_id = _HUB_ID.fullmatch(source) and not table_suffix(path)
    if source.startswith(_HUB_PREFIX) or (could_be_id and not nearest and not path.parent.is_dir()):
        yield from _read_hub(source, split)
    else:
        advice = f" Did you mean {nearest}?" if nearest else ""
        if could_be_id:
            advice += f" For the Hub data set, write {_HUB_PREFIX}{source}."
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


def table_suffix(path: Path) -> str | None:
    """Gives ".csv" for `Train.CSV.gz`, and None for a name that is not a table's."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES else None


def _read_file(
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
        if start.startswith(("{", "[{")) or start == "[" or suffix in (".jsonl", ".ndjson", ".json"):
            yield from read_json(path, encoding)
        elif suffix or path.suffix.lower() in ("", ".txt", ".gz"):
            yield from read_delimited(path, expected, encoding)
        else:
            raise UserError(f"{path}: cannot read {path.suffix} files. Save the data as {_FORMATS}.")
    except (EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Download or export it again.") from None


def _files_in(folder: Path, split: Split | None) -> list[Path]:
    """The folder's table files in name order; only those of `split` if their names tell splits apart."""
    if saved := _saved_shards(folder, split):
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
        suffix = table_suffix(path)
        if suffix and path.is_file() and not hidden and path.name not in _METADATA_FILES:
            (tables if suffix in WRITTEN_SUFFIXES else lesser).append(path)
    if tables and lesser:
        logger.warning("%s: leaving out %s. Name such a file to read it.", folder, _listed(lesser, folder))
    return tables or lesser


def _saved_shards(folder: Path, split: Split | None) -> list[Path]:
    """The files that a `save_to_disk` folder lists, without its caches. Any other folder gives none."""
    try:
        if (index := folder / "dataset_dict.json").is_file():
            names = json.loads(index.read_bytes())["splits"]
            is_lone = len(names) == 1 and names[0] not in SPLIT_NAMES
            name = choose_split(names, None if is_lone else split)
            if name is None:
                trouble = f"has no {split} split" if split else "holds several splits"
                raise UserError(
                    f"{folder} {trouble}. Name one of {', '.join(str(folder / n) for n in names)}."
                )
            folder /= name
        elif not ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
            return []
        index = folder / "state.json"
        return [folder / shard["filename"] for shard in json.loads(index.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{index} is not as `save_to_disk` writes it. Save the data set again.") from None


def _listed(paths: list[Path], folder: Path) -> str:
    return some_of([str(path.relative_to(folder)) for path in paths], ", ", 6)


def _read_hub(source: str, default_split: Split | None) -> Iterator[Row]:
    parsed = _HUB_ID.fullmatch(source.removeprefix(_HUB_PREFIX))
    if not parsed:
        raise UserError(f"{source}: write a Hub data set as OWNER/NAME[:CONFIG][:SPLIT].")
    name, config, split = parsed.groups("")
    if not split and config in SPLIT_NAMES:
        config, split = "", config

    neither = f"{source}: no such file or folder, and"
    try:
        datasets = importlib.import_module("datasets")
        load_dataset = datasets.load_dataset  # a local folder named `datasets` imports, but lacks this
    except (ImportError, AttributeError):
        raise UserError(
            f"{neither} reading it from the Hub needs the `datasets` package: run `pip install datasets`."
        ) from None
    try:
        parts = load_dataset(name, config or None, streaming=True)
    except Exception as error:  # `datasets` has no common base for missing, gated and unreachable
        raise UserError(
            f"{neither} it could not be loaded from the Hub: {error}\n"
            f"Check the id and your connection. To name a config, write {name}:CONFIG."
        ) from error

    chosen = split or choose_split(parts, default_split)
    if chosen not in parts:
        choices = ", ".join(f"{name}:{config}:{part}" for part in parts)
        raise UserError(f"{source} has no {split or default_split or 'single'} split. Name one of {choices}.")
    place, number = f"{name}:{config}:{chosen}", 0
    try:
        for number, values in enumerate(parts[chosen], 1):
            yield Row(values, f"{place} row {number}", storage="arrow")
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{place} could not be streamed from the Hub after {counted(number, 'row')}: {error}\n"
            "Check your connection, or download the data set and name its folder."
        ) from error
