"""Append-only JSON Lines files whose rows are numbered, by step or otherwise."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posttrain.core import durable, strict_json
from posttrain.core.errors import UserError


@dataclass(frozen=True)
class StepLog:
    path: Path
    key: str = "step"

    def is_empty(self) -> bool:
        return not self.path.exists() or self.path.stat().st_size == 0

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        lines = "".join(strict_json.dumps(row) + "\n" for row in rows)
        with self.path.open("ab") as file:
            file.write(lines.encode())

    def sync(self) -> None:
        if self.path.exists():
            durable.sync(self.path)

    def read(self) -> list[dict[str, Any]]:
        return list(self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every row, short of a last line that a kill tore."""
        return self._rows(None)

    def read_through(self, step: int) -> list[dict[str, Any]]:
        """The rows that `cut_after` would leave."""
        return list(self._rows(sum(1 for _ in self._lines_through(step))))

    def last(self) -> dict[str, Any]:
        """The last whole row; empty if there is none."""
        last: dict[str, Any] = {}
        for line in self._lines():
            last = self._parse(line) or last
        return last

    def cut_after(self, step: int) -> None:
        """Drop whatever follows the last whole row of `step` or an earlier one."""
        if self.is_empty():
            return
        end, last_line = 0, b"\n"
        for last_line in self._lines_through(step):
            end += len(last_line)
        with self.path.open("r+b") as file:
            file.seek(end)
            file.truncate()
            if not last_line.endswith(b"\n"):  # an editor removed it
                file.write(b"\n")

    def _lines(self) -> Iterator[bytes]:
        if not self.is_empty():
            with self.path.open("rb") as file:
                yield from file

    def _lines_through(self, step: int) -> Iterator[bytes]:
        kept = 0
        for number, line in enumerate(self._lines(), start=1):
            if (row := self._parse(line)) and row[self.key] <= step:
                kept = number
        return itertools.islice(self._lines(), kept)

    def _rows(self, lines: int | None) -> Iterator[dict[str, Any]]:
        for number, line in enumerate(itertools.islice(self._lines(), lines), start=1):
            if row := self._parse(line):
                yield row
            elif line.strip() and line.endswith(b"\n"):
                raise UserError(f"{self.path}, line {number}, is damaged. Repair or delete that line.")

    def _parse(self, line: bytes) -> dict[str, Any] | None:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            return None
        return row if isinstance(row, dict) and isinstance(row.get(self.key), int) else None
