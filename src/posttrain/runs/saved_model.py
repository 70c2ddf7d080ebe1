"""A run's `model/`. It records its step and its files, so that a later save replaces nothing else."""

import hashlib
import itertools
import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from posttrain.core import durable
from posttrain.runs.checkpoints import CheckpointStore

logger = logging.getLogger(__name__)

RECORD = "saved_by_posttrain.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_TENSORS_COMPARED = 8


@dataclass(frozen=True)
class _Record:
    step: int | None
    files: dict[str, str | None]
    """Each file's SHA-256, which tells whether the user has edited it. Weights have none."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder from release 0.1.0, or one whose record is gone or damaged."""
        try:
            return TypeAdapter(cls).validate_json((folder / RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None


class SavedModel:
    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path)) if path.is_symlink() else path

    def folder(self) -> Path | None:
        """Where it is, even if a kill came between the two renames that replace it."""
        return next(filter(Path.is_dir, (self._path, durable.previous(self._path))), None)

    def settle(self) -> None:
        durable.settle_folder(self._path, self._retire)

    @contextmanager
    def replacing(self, step: int | None) -> Iterator[Path]:
        with durable.replacing_folder(self._path, self._retire) as folder:
            yield folder
            written = sorted(filter(Path.is_file, folder.rglob("*")))
            files = {each.relative_to(folder).as_posix(): _digest(each) for each in written}
            (folder / RECORD).write_text(json.dumps(vars(_Record(step, files)), indent=2))

    def step(self, checkpoints: CheckpointStore, otherwise: int | None) -> int | None:
        """That of its weights: None if they match no checkpoint, and `otherwise` if nothing can tell."""
        if not (folder := self.folder()):
            return otherwise
        if record := _Record.read(folder):
            return record.step
        verdicts = []
        for step, checkpoint in checkpoints.files():
            with suppress(SafetensorError):  # damage is reported by whatever needs the file
                verdicts.append(_holds_weights_of(checkpoint, folder))
                if verdicts[-1]:
                    return step
        return None if False in verdicts else otherwise

    def _retire(self, old: Path) -> None:
        """Delete our files from the earlier folder, and move the user's. A kill may cut this anywhere."""
        for path in self._own_files(old):
            path.unlink()
            if path.parent != old and not any(path.parent.iterdir()):
                path.parent.rmdir()
        for path in sorted({*old.iterdir()} - {old / RECORD}):
            names = itertools.chain([path.name], (f"{path.name}.yours-{n}" for n in itertools.count(1)))
            name = next(name for name in names if not os.path.lexists(self._path / name))
            path.rename(self._path / name)
            if name != path.name:
                logger.warning("%s was written anew. Your version is now %s.", self._path / path.name, name)
        (old / RECORD).unlink(missing_ok=True)
        old.rmdir()

    def _own_files(self, old: Path) -> list[Path]:
        if record := _Record.read(old):
            # The record only selects from what is in the folder, so an edited one cannot reach outside it.
            present = {each.relative_to(old).as_posix(): each for each in old.rglob("*") if each.is_file()}
            names = present.keys() & record.files.keys()
            return [present[name] for name in names if _digest(present[name]) == record.files[name]]
        new = _Record.read(self._path)
        return [
            path
            for path in filter(Path.is_file, old.iterdir())
            if _WEIGHTS.fullmatch(path.name) or (new and path.name in new.files)
        ]


def _digest(path: Path) -> str | None:
    if path.suffix == ".safetensors":
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _holds_weights_of(checkpoint: Path, folder: Path) -> bool | None:
    """Whether the checkpoint's smallest trained tensors are in the folder. None if none can be compared."""
    saved = defaultdict(list)
    for path in folder.glob("*.safetensors"):
        for size, name in _sizes(path):
            saved[size].append((path, name))
    trained = [each for each in _sizes(checkpoint) if each[1].startswith("weights/") and each[0] in saved]
    compared = sorted(trained)[:_TENSORS_COMPARED]
    known = {_values(*each) for size in {size for size, _ in compared} for each in saved[size]}
    return all(_values(checkpoint, name) in known for _, name in compared) if compared else None


def _sizes(path: Path) -> list[tuple[int, str]]:
    with safe_open(path, framework="np", backend="pread") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
        return [
            (math.prod(each.get_shape()), name) for name, each in slices.items() if each.get_dtype() == "F32"
        ]


def _values(path: Path, name: str) -> bytes:
    """A digest that ignores their order, as saving renames tensors and transposes some."""
    with safe_open(path, framework="np", backend="pread") as file:
        return hashlib.sha256(np.sort(file.get_tensor(name), axis=None).tobytes()).digest()
