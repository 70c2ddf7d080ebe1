"""The folder that a command writes to. It is locked, and is only ever joined by the same job."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from posttrain.core import durable, strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.formats import CONFIG, MANIFEST
from posttrain.core.paths import expanded
from posttrain.runs.manifest import Manifest, Released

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
    ) -> Iterator[Self]:
        """Lock `out`, and start a run there or join the same one. `out` itself may always change.

        `released` is called, once, only if the folder holds fingerprints of version 1. Without it, those
        are compared with the `fingerprints` of the same names.
        """
        run = cls(out, Manifest(json.loads(strict_json.dumps(settings)), dict(fingerprints), command=command))
        may_change = {"out", *may_change}
        with ExitStack() as stack:
            with explaining_storage_errors(f"use --out {run.path}"):
                # Compared before the lock is taken, which would leave a file in a refused folder.
                seen = run._stored_run()
                run._require_same(seen, may_change, released)
                stack.enter_context(_locked(run.path))
                if (stored := run._stored_run()) != seen:
                    run._require_same(stored, may_change, released)
                if stored:
                    run._manifest = replace(run._manifest, saved_model=stored.saved_model)
                else:
                    run._write_manifest()
            yield run

    @classmethod
    def stored_manifest(cls, out: str | Path) -> Manifest | None:
        """That of the run in `out`, if one has recorded anything there."""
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
        """The run that the folder holds. A start that recorded nothing is none."""
        stored = Manifest.read(self.path)
        if stored is None:
            if self.path.exists() and not self.path.is_dir():
                raise UserError(f"--out {self.path} is a file. Name a new or empty folder.")
            if self.path.exists() and any(entry.name not in _LITTER for entry in self.path.iterdir()):
                raise UserError(
                    f"--out {self.path} is not empty and holds no run. Name a new or empty folder."
                )
            return None
        is_other = stored.command != self._manifest.command
        return stored if (self._has_files() if is_other else self._has_work()) else None

    def _require_same(
        self, stored: Manifest | None, may_change: Collection[str], released: Released | None
    ) -> None:
        if stored and (changes := self._manifest.changes_from(stored, may_change, released)):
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
