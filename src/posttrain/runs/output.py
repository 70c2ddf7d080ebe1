"""The `--out` folder of any command that can resume.

A `Manifest` says which run a folder holds. `OutputFolder` locks the folder, and lets only that same run
continue in it. A `StepLog` is a log there that can be cut back to the step that the run resumes from.
"""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import tomli_w
from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from posttrain.config.base import flag
from posttrain.core import durable, strict_json
from posttrain.core.errors import (
    CONFIG,
    FORMATS,
    MANIFEST,
    UserError,
    explaining_storage_errors,
    refuse_newer,
)
from posttrain.core.files import expanded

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
    out_of_patience_at: int | None = None
    """The step at which --patience ended the run, if it did."""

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
        # TOML has no null.
        given = {name: value for name, value in self.settings.items() if value is not None}
        files = [
            (CONFIG, tomli_w.dumps(given)),
            (MANIFEST, strict_json.dumps({"format": FORMATS["run"], **vars(self)}, indent=2)),
        ]
        # A kill may come between the two. A new folder is known as ours only by its manifest, and in a moved
        # one, a config.toml whose `out` lagged behind would pass for one that the user had edited.
        for name, text in files if (folder / MANIFEST).exists() else reversed(files):
            durable.write_text(folder / name, text)

    @property
    def trains(self) -> bool:
        """Whether the folder is one run of a trainer."""
        return self.command not in ("score", "sweep", "trial")

    def is_finished(self, step: int, epoch: float) -> bool:
        """Whether a run whose logs end here has gone as far as it was asked to."""
        if step == self.out_of_patience_at:
            return True
        if (steps := self.settings.get("steps")) is not None:
            return bool(step >= steps)
        # Epochs are rounded to whole steps.
        return step > 0 and epoch * (1 + 0.51 / step) >= (self.settings.get("epochs") or 1)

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


_LOCK = ".lock"
# A folder with only these is empty: a killed start, a file browser or the file system put them there.
_LITTER = {_LOCK, durable.partial(Path(MANIFEST)).name, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class OutputFolder:
    def __init__(self, out: str | Path, manifest: Manifest) -> None:
        self.path = expanded(out)
        self._manifest = manifest
        self._written_manifest: Manifest | None = None

    @classmethod
    @contextmanager
    def open(
        cls,
        out: str | Path,
        settings: Mapping[str, Any],
        fingerprints: Mapping[str, str],
        may_change: Collection[str] = (),
        command: str = "rl",
        released: Released | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> Iterator[Self]:
        """Lock `out`, and start a run there or join the same one. `out` itself may always change.

        `released` is called, once, only if the folder holds fingerprints of version 1. Without it, those
        are compared with the `fingerprints` of the same names. `defaults` stand in for the settings that
        the stored run is too old to have.
        """
        run = cls(out, Manifest(json.loads(strict_json.dumps(settings)), dict(fingerprints), command=command))
        changes_from = partial(
            run._manifest.changes_from,
            may_change={"out", *may_change},
            released=released,
            defaults=defaults or {},
        )
        with ExitStack() as stack:
            with explaining_storage_errors(f"use --out {run.path}"):
                # Compared before the lock is taken, which would leave a file in a refused folder.
                seen = run._stored_run()
                run._require_same(seen, changes_from)
                stack.enter_context(_locked(run.path))
                if (stored := run._stored_run()) != seen:
                    run._require_same(stored, changes_from)
                if stored:
                    run._manifest = replace(
                        run._manifest,
                        saved_model=stored.saved_model,
                        out_of_patience_at=stored.out_of_patience_at,
                    )
                else:
                    run._write_manifest()
            yield run

    @classmethod
    def stored_manifest(cls, out: str | Path) -> Manifest | None:
        """Returns the manifest of the run in `out`, or None if no run has recorded anything there."""
        with explaining_storage_errors(f"use --out {out}"):
            return cls(out, Manifest({}, {}))._stored_run()

    @classmethod
    def stored_settings(cls, out: str | Path) -> dict[str, Any]:
        """The settings of the run in `out`; empty if none has recorded anything there."""
        stored = cls.stored_manifest(out)
        return stored.settings if stored else {}

    def write_rows(self, name: str, rows: Iterable[object]) -> None:
        """Replace a JSON Lines file."""
        with (
            self._writing(name),
            durable.replacing_file(self.path / name) as unfinished,
            unfinished.open("w") as file,
        ):
            file.writelines(strict_json.dumps(row) + "\n" for row in rows)

    def note_rejected(self, rows: Sequence[object]) -> None:
        if rows:
            self.write_rows("rejected.jsonl", rows)

    def _has_work(self) -> bool:
        """Whether the run has recorded anything that another run must not overwrite."""
        return self._has_files()

    def _has_files(self) -> bool:
        own = {MANIFEST, CONFIG, *_LITTER}
        return any(entry.name not in own for entry in self.path.iterdir())

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        with explaining_storage_errors(f"write {what} to {self.path}"):
            self._write_manifest()  # only now, so that a command which is refused later changes nothing
            yield

    def _write_manifest(self) -> None:
        if self._manifest != self._written_manifest:
            self._manifest.write(self.path)
            self._written_manifest = self._manifest

    def _stored_run(self) -> Manifest | None:
        """Returns the manifest of the run in the folder. A start that recorded nothing does not count."""
        stored = Manifest.read(self.path)
        if stored is None:
            advice = "Name a new or empty folder."
            if self.path.exists() and not self.path.is_dir():
                raise UserError(f"--out {self.path} is a file. {advice}")
            if self.path.exists() and any(entry.name not in _LITTER for entry in self.path.iterdir()):
                raise UserError(f"--out {self.path} is not empty and holds no run. {advice}")
            return None
        is_other = stored.command != self._manifest.command
        return stored if (self._has_files() if is_other else self._has_work()) else None

    def _require_same(self, stored: Manifest | None, changes_from: Callable[[Manifest], list[str]]) -> None:
        if stored and (changes := changes_from(stored)):
            listed = "".join(f"  {change}\n" for change in changes)
            raise UserError(
                f"{self.path} holds a different run:\n{listed}Use another --out for a new run. "
                f"To resume this one, use its data and its settings, which are in {self.path / CONFIG}."
            )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create --out {folder}: {error.strerror}. Name another folder.") from None
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another command is using {folder}. Wait for it, or use another --out.") from None
    with lock:
        yield


@dataclass(frozen=True)
class StepLog:
    """An append-only JSON Lines file, whose rows are numbered by their field `key`."""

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
