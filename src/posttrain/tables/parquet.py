"""Rows of a Parquet file, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.tables.row import Row

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches(_BATCH_ROWS):
                for index, field in enumerate(batch.schema):
                    if field.type == pa.float32():  # through text, or 0.1 would read as 0.10000000149
                        widened = batch.column(index).cast(pa.string()).cast(pa.float64())
                        batch = batch.set_column(index, field.name, widened)
                for values in batch.to_pylist():
                    number += 1
                    yield Row(values, f"{path} row {number}", path)
    except pa.ArrowException as error:
        raise UserError(
            f"{path} cannot be read as Parquet: {error} Download or export the file again."
        ) from None
