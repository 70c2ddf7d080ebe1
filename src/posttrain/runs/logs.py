"""Append-only JSON Lines files whose rows are numbered, by step or otherwise."""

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
        if self.is_empty():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if row := self._parse(line):
                    yield row
                elif line.strip() and line.endswith(b"\n"):
                    raise UserError(f"{self.path}, line {number}, is damaged. Repair or delete that line.")

    def cut_after(self, step: int) -> None:
        """Drop whatever follows the last whole row of `step` or an earlier one."""
        if self.is_empty():
            return
        with self.path.open("r+b") as file:
            end, last_line = 0, b"\n"
            for line in file:
                if (row := self._parse(line)) and row[self.key] <= step:
                    end, last_line = file.tell(), line
            file.seek(end)
            file.truncate()
            if not last_line.endswith(b"\n"):  # an editor removed it
                file.write(b"\n")

    def _parse(self, line: bytes) -> dict[str, Any] | None:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            return None
        return row if isinstance(row, dict) and isinstance(row.get(self.key), int) else None
