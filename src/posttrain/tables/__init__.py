"""Streams a table in any file format as rows that know where they came from. Start at `source.py`."""

from posttrain.tables.row import MISSING, Row, column_names, fold, lookup, parse_roles
from posttrain.tables.source import read_rows
from posttrain.tables.splits import Split
from posttrain.tables.writing import own_suffix, write_rows

__all__ = [
    "MISSING",
    "Row",
    "Split",
    "column_names",
    "fold",
    "lookup",
    "own_suffix",
    "parse_roles",
    "read_rows",
    "write_rows",
]
