"""Reads Parquet and Arrow files a few rows at a time, and writes rows as Parquet."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.tables.row import Row, too_large

if TYPE_CHECKING:
    import pyarrow as pa

ARROW_SUFFIXES = (".parquet", ".arrow")
_BATCH_BYTES = 32_000_000
_MOST_ROWS = 256
_FEW_ROWS = 16
_JSON = "arrow.json"  # `datasets` stores a column or field of mixed types as text of this type.


def read_arrow(path: Path) -> Iterator[Row]:
    import pyarrow as pa

    try:
        batches = _parquet_batches(path) if _is_parquet(path) else _arrow_batches(path)
        for number, values in enumerate(values_in(batches), 1):
            yield Row(values, f"{path} row {number}", path, storage="arrow")
    except (pa.ArrowException, ValueError) as error:
        kind = "Parquet" if _is_parquet(path) else "Arrow"
        raise UserError(
            f"{path} cannot be read as {kind}: {error} Download or export the file again."
        ) from None


def values_in(batches: Iterable["pa.RecordBatch | pa.Table"]) -> Iterator[dict[str, Any]]:
    """Yields the cells of each row. The batches share one schema."""
    import pyarrow as pa

    for number, batch in enumerate(batches):
        if number == 0:
            narrow = [index for index, kind in enumerate(batch.schema.types) if kind == pa.float32()]
            with_json = [field for field in batch.schema if _JSON in str(field.type)]
        for index in narrow:  # through text, or 0.1 would read as 0.10000000149
            widened = batch.column(index).cast(pa.string()).cast(pa.float64())
            batch = batch.set_column(index, batch.schema.names[index], widened)
        for values in batch.to_pylist():
            for field in with_json:
                values[field.name] = _convert_json(values[field.name], field.type, json.loads)
            yield values


def parquet_bytes(rows: Sequence[Row], names: Sequence[str]) -> bytes:
    """Rows from Parquet or Arrow keep their column types."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {name: [row.values.get(name) for row in rows] for name in names}
    source = rows[0].file
    if source and rows[0].storage == "arrow":
        schema = pq.read_schema(source) if _is_parquet(source) else next(_arrow_batches(source)).schema
        stored = {
            field.name: pa.array(
                [_convert_json(value, field.type, json.dumps) for value in columns[field.name]],
                _json_as_text(field.type),
            )
            for field in schema
        }
        table = pa.table(stored).cast(schema)
    else:
        table = pa.table(columns)
    pq.write_table(table, contents := io.BytesIO())
    return contents.getvalue()


def _is_parquet(path: Path) -> bool:
    return path.name.lower().endswith((".parquet", ".parquet.gz"))


def _parquet_batches(path: Path) -> Iterator["pa.RecordBatch"]:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            columns = [group.column(number) for number in range(group.num_columns)]
            # Equal values take almost no room in the file, so they are counted too.
            size = sum(max(column.total_uncompressed_size, column.num_values) for column in columns)
            if size > 8 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):
                raise too_large(f"{path} row group {index + 1}")
            yield from table.iter_batches(_batch_rows(size, group.num_rows), [index], use_threads=False)


def _arrow_batches(path: Path) -> Iterator["pa.RecordBatch"]:
    """`datasets` writes Arrow's stream format, and most other programs its file format."""
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        if file.read_at(min(6, file.size()), 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts the offsets in a damaged file, and would crash.
            step = _batch_rows(batch.get_total_buffer_size(), batch.num_rows)
            yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))


def _batch_rows(size: int, rows: int) -> int:
    """How many rows to expand at once, out of `rows` that are stored in `size` bytes.

    A value that repeats is stored once, so each row may be as large as all of them. That bound would make
    large files slow, so a few rows are taken in any case, if rows of the mean size allow it.
    """
    surely_fit = _BATCH_BYTES // max(size, 1)
    likely_fit = _BATCH_BYTES * rows // max(size, 1)
    return max(1, min(surely_fit, _MOST_ROWS), min(likely_fit // _MOST_ROWS, _FEW_ROWS))


def _convert_json(value: Any, kind: "pa.DataType", convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to each part of the value whose type is JSON."""
    if value is None or _JSON not in str(kind):
        return value
    if getattr(kind, "extension_name", None) == _JSON:
        return convert(value)
    if hasattr(kind, "value_type"):
        return [_convert_json(item, kind.value_type, convert) for item in value]
    if isinstance(value, dict):
        return {field.name: _convert_json(value.get(field.name), field.type, convert) for field in kind}
    return value


def _json_as_text(kind: "pa.DataType") -> "pa.DataType":
    """pyarrow builds no list or struct of JSON values, but casts one of strings to it."""
    import pyarrow as pa

    if _JSON not in str(kind):
        return kind
    if hasattr(kind, "value_type"):
        return pa.list_(_json_as_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_json_as_text(field.type)) for field in kind])
    return getattr(kind, "storage_type", kind)
