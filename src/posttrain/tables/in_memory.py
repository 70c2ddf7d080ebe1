"""Reads the rows of a Python object, as the values that the same rows in a JSONL file would have.

A library is looked up among those already imported, since an object of its own implies that it is one.
"""

import datetime
import math
import os
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING
from posttrain.tables.arrow import values_in
from posttrain.tables.row import Row, too_deep
from posttrain.tables.splits import SPLIT_NAMES, Split, choose_split

_BATCH_ROWS = 64


def read_object(table: Any, name: str, split: Split | None) -> Iterator[Row]:
    """A row's place is its index in `table`, counted from 0. Rows share no list or dict with `table`."""
    if _is(table, "datasets", "DatasetDict"):
        is_lone = len(table) == 1 and next(iter(table)) not in SPLIT_NAMES
        chosen = choose_split(table, None if is_lone else split)
        if chosen is None:
            raise UserError(
                f"{name} has no {split or 'single'} split. Give one of its splits: {', '.join(table)}."
            )
        table, name = table[chosen], f"{name}[{chosen!r}]"
    index = None
    for index, record in enumerate(_records(table, name)):
        where = f"{name}[{index}]"
        if not isinstance(record, Mapping):
            example = ', such as {"prompt": ..., "answer": ...}'
            raise UserError(f"{where} is of type {type(record).__name__}, but a row is a dict{example}.")
        yield Row({str(key): _plain(value, where, key, 1) for key, value in record.items()}, where)
    if index is None:
        raise UserError(f"{name} has no rows.")


def _is(value: object, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _records(table: Any, name: str) -> Iterator[Any]:
    if isinstance(table, list | tuple):
        return iter(table)
    if _is(table, "datasets", "Dataset"):
        return _dataset_records(table)
    if _is(table, "pandas", "DataFrame"):
        return _pandas_records(table, name)
    if _is(table, "polars", "DataFrame"):
        polars = sys.modules["polars"]
        # Through text, or 0.1 would read as 0.10000000149.
        widened = table.with_columns(polars.col(polars.Float32).cast(polars.String).cast(polars.Float64))
        return map(_unpadded, widened.iter_rows(named=True))
    if isinstance(table, Iterator) or any(
        _is(table, "datasets", kind) for kind in ("IterableDataset", "IterableDatasetDict")
    ):
        raise UserError(
            f"{name} is a stream ({type(table).__name__}), but the rows are read more than once and must "
            "be the same each time. Give a list of them, such as list(itertools.islice(rows, 10_000))."
        )
    raise UserError(
        f"{name} is of type {type(table).__name__}. Give a list with a dict for each row, a "
        "`datasets.Dataset`, a pandas or polars DataFrame, or a path."
    )


def _dataset_records(dataset: Any) -> Iterator[Any]:
    if dataset.format["type"] == "custom":  # its transform makes the rows
        return iter(dataset)
    # As Arrow, an image is its file's own bytes or path, which decoding it would lose.
    return map(_unpadded, values_in(dataset.with_format("arrow").iter(_BATCH_ROWS)))


def _unpadded(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object in a column all the fields that any of them has."""

    def unpadded(value: Any) -> Any:
        if isinstance(value, list):
            return [unpadded(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"bytes", "path"} and value["bytes"] is None:  # how `datasets` names an image
            return value["path"]
        return {key: unpadded(each) for key, each in value.items() if each is not None}

    return {column: unpadded(value) for column, value in record.items()}


def _pandas_records(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    """An index counts as a column only if it has a name."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"{name} has more than one column named {repeated!r}. Rename or drop one.")
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    columns = {level: frame.index.get_level_values(level) for level in levels} | dict(frame.items())
    for cells in zip(*map(_pandas_cells, columns.values()), strict=True):
        yield dict(zip(columns, cells, strict=True))


def _pandas_cells(column: Any) -> Iterator[Any]:
    """pandas turns a column of integers into floats when one is missing, and this turns them back."""
    if column.dtype == "float64" and column.hasnans:
        present = column.dropna().to_numpy()
        if all(each.is_integer() and abs(each) <= 2**53 for each in present):
            return (None if math.isnan(each) else int(each) for each in column.array)
    if column.dtype == "float[pyarrow]":  # its cells would come already widened to 64 bits
        return iter(column.astype("Float32").array)
    return iter(column.array)


def _plain(value: Any, where: str, column: object, depth: int) -> Any:
    if value is None or type(value) in (str, int, bool, bytes, Decimal):
        return value
    if depth > MAX_NESTING + 1:  # as a list that holds itself is
        raise too_deep(where)
    if isinstance(value, Mapping):
        return {str(key): _plain(each, where, column, depth + 1) for key, each in value.items()}
    if _is(value, "torch", "Tensor"):
        value = value.tolist()
    elif _is(value, "numpy", "ndarray"):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, list | tuple):
        return [_plain(each, where, column, depth + 1) for each in value]
    if _is(value, "numpy", "floating"):
        value = float(str(value))  # through text, or a float32's 0.1 would read as 0.10000000149
    elif _is(value, "numpy", "datetime64"):
        value = value.astype("datetime64[us]").item() if "T" in str(value) else value.item()
    elif _is(value, "numpy", "generic"):
        value = value.item()
    pandas = sys.modules.get("pandas")
    if value is None or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return None
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, str | int | bytes):
        return value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike | UUID | datetime.timedelta):
        return str(value)
    if _is(value, "PIL.Image", "Image"):
        return value.copy()
    raise UserError(
        f"{where}: {column!r} holds a value of type {type(value).__name__}. Convert it to text, a number, a "
        "list or a dict, or drop the column."
    )
