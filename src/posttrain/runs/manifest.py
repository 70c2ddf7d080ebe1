"""What marks a folder as a run, and tells one run from another."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import TypeAdapter

from posttrain.core import durable, strict_json
from posttrain.core.errors import UserError
from posttrain.core.formats import FORMATS, MANIFEST, refuse_newer
from posttrain.core.settings import flag

FORMAT = FORMATS["run"]
CONFIG = "config.toml"


@dataclass(frozen=True)
class Manifest:
    # The settings are kept here as well as in config.toml, which users edit and pass back through --config.
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    saved_model: bool = False
    command: str = "rl"

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / MANIFEST
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            refuse_newer("run", stored["format"], folder, "use another folder")
            return TypeAdapter(cls).validate_python(stored)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{path} is damaged. Restore it, or use another folder.") from None

    def write(self, folder: Path) -> None:
        durable.write_text(folder / MANIFEST, strict_json.dumps({"format": FORMAT, **vars(self)}, indent=2))
        # TOML has no null.
        given = {name: value for name, value in self.settings.items() if value is not None}
        durable.write_text(folder / CONFIG, tomli_w.dumps(given))

    def changes_from(self, old: Self, may_change: Collection[str]) -> list[str]:
        """A line for each setting or fingerprint that makes this another run than `old`."""
        if self.command != old.command:
            return [f"it was made by `posttrain {old.command}`"]
        pairs = [
            (flag(name), old.settings.get(name), self.settings.get(name))
            for name in old.settings  # a setting that is newer than the run cannot have changed
            if name not in may_change
        ] + [
            (f"the fingerprint of {name}", old.fingerprints.get(name), self.fingerprints.get(name))
            for name in old.fingerprints | self.fingerprints
        ]
        return [
            f"{label} was {_show(was)} and is now {_show(now)}" for label, was, now in pairs if was != now
        ]


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)


def is_finished(settings: Mapping[str, Any], step: int, epoch: float) -> bool:
    """Whether a run with these settings has gone as far as it was asked to."""
    if steps := settings.get("steps"):
        return step >= steps
    # Epochs are rounded to whole steps.
    return step > 0 and epoch * (1 + 0.51 / step) >= (settings.get("epochs") or 1)
