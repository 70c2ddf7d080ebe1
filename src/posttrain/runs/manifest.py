"""What marks a folder as a run, and tells one run from another."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import TypeAdapter

from posttrain.config.base import flag
from posttrain.core import durable, strict_json
from posttrain.core.errors import CONFIG, FORMATS, MANIFEST, UserError, refuse_newer

FORMAT = FORMATS["run"]
FINGERPRINT_VERSION = 2

Released = Callable[[Mapping[str, str]], Mapping[str, str]]
"""Given a folder's fingerprints of version 1, returns those of today's inputs as that version took them."""

_MODELS = ("model", "vision_tower")


@dataclass(frozen=True)
class Manifest:
    # The settings are kept here as well as in config.toml, which users edit and pass back through --config.
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    saved_model: bool = False
    command: str = "rl"
    fingerprint_version: int = FINGERPRINT_VERSION

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / MANIFEST
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            refuse_newer("run", stored["format"], folder, "use another folder")
            return TypeAdapter(cls).validate_python({"fingerprint_version": 1} | stored)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{path} is damaged. Restore it, or use another folder.") from None

    def write(self, folder: Path) -> None:
        given = {
            name: value for name, value in self.settings.items() if value is not None
        }  # TOML has no null
        files = [
            (CONFIG, tomli_w.dumps(given)),
            (MANIFEST, strict_json.dumps({"format": FORMAT, **vars(self)}, indent=2)),
        ]
        # A kill may come between the two. A new folder is known as ours only by its manifest, and in a moved
        # one, a config.toml whose `out` lagged behind would pass for one that the user had edited.
        for name, text in files if (folder / MANIFEST).exists() else reversed(files):
            durable.write_text(folder / name, text)

    def changes_from(
        self, old: Self, may_change: Collection[str], released: Released | None, defaults: Mapping[str, Any]
    ) -> list[str]:
        """Returns a line for each setting or fingerprint that makes this another run than `old`.

        A run that is older than a setting ran as it does with that setting's value in `defaults`.
        """
        if self.command != old.command:
            return [f"it was made by `posttrain {old.command}`"]
        # Without a fingerprint, only its name tells that a model is the same one.
        may_change = {*may_change} - {name for name in _MODELS if flag(name) not in old.fingerprints}
        pairs = [
            (flag(name), was, self.settings.get(name))
            for name, was in {**defaults, **old.settings}.items()
            if name not in may_change
        ]
        fingerprints = self._fingerprints_for(old, released)
        pairs += [
            (f"the fingerprint of {name}", old.fingerprints.get(name), fingerprints.get(name))
            for name in old.fingerprints | fingerprints
        ]
        return [
            f"{label} was {_show(was)} and is now {_show(now)}"
            for label, was, now in pairs
            if _plain(was) != _plain(now)
        ]

    def _fingerprints_for(self, old: Self, released: Released | None) -> dict[str, str]:
        """Today's inputs, in the terms in which `old` recorded its own."""
        if old.fingerprint_version == self.fingerprint_version:
            return self.fingerprints
        if released:
            return dict(released(old.fingerprints))
        return {name: value for name, value in self.fingerprints.items() if name in old.fingerprints}


def _plain(value: object) -> object:
    """A setting may become repeatable, so a list of one equals its item, and an empty one is unset."""
    if value in ([], {}):
        return None
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _show(value: object) -> str:
    return "unset" if value is None else repr(value)


def is_finished(settings: Mapping[str, Any], step: int, epoch: float) -> bool:
    """Whether a run with these settings has gone as far as it was asked to."""
    if steps := settings.get("steps"):
        return step >= steps
    # Epochs are rounded to whole steps.
    return step > 0 and epoch * (1 + 0.51 / step) >= (settings.get("epochs") or 1)
