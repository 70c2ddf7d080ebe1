"""The raw results: one JSON line a repeat, appended as it is measured."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from posttrain.core.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    setup: dict[str, Any]  # contender, options, workload, machine and versions
    repeat: int
    prompts_digest: str
    measured_at: str
    seconds: float
    prompt_tokens: int  # each prompt once, however often a contender computes it
    completion_tokens: int
    peak_memory_bytes: int
    cores_used_by_others: float  # the mean since the contender's process started
    details: dict[str, Any]


def append(path: Path, result: Result) -> None:
    torn = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * torn + json.dumps({"version": FORMAT_VERSION, **asdict(result)}) + "\n")


def read(path: Path) -> list[Result]:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results = []
    for number, line in enumerate(lines, start=1):
        try:
            fields = json.loads(line)
        except json.JSONDecodeError:
            logging.getLogger(__name__).warning("%s, line %d was cut short and is ignored.", path, number)
            continue
        if not isinstance(fields, dict) or fields.pop("version", None) != FORMAT_VERSION:
            raise UserError(f"{path}, line {number} is not in format {FORMAT_VERSION}. Choose another --out.")
        results.append(Result(**fields))
    return results
