"""The weights in a run folder: its checkpoints, and the model folders `model/` and `best/`.

A checkpoint is one safetensors file, with the training loop's state in its header and its checksum in its
name. A model folder records its step and its files, so that a later save replaces nothing of the user's.
"""

import hashlib
import itertools
import json
import logging
import math
import os
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from torch import Tensor


_NAME = re.compile(r"step-(\d+)-[0-9a-f]{8}\.safetensors")
_SCRATCH = ".partial"
_TYPE_NAMES = {"torch.float32": "F32", "torch.int32": "I32", "torch.int64": "I64"}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]

    @classmethod
    def if_whole(cls, path: Path, step: int) -> Self | None:
        if path.name != _name(step, _checksum(path)):
            return None
        with safe_open(path, framework="pt", backend="pread") as file:
            return cls(path, step, json.loads(file.metadata()["state"]))

    @classmethod
    def verified(cls, path: Path) -> Self:
        """Opens the checkpoint that a user has named."""
        with explaining_storage_errors(f"read {path}"):
            if not path.is_file():
                present = ", ".join(each.name for _, each in CheckpointStore(path.parent).files()) or "none"
                raise UserError(f"There is no {path}. A run keeps its last two checkpoints, here {present}.")
            if checkpoint := cls.if_whole(path, step_of(path) or 0):
                return checkpoint
        raise UserError(f"The checkpoint {path} is damaged: its checksum differs. Use another one.")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        with safe_open(self.path, framework="pt", backend="pread") as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}

    def require_fit(self, tensors: Mapping[str, "Tensor"]) -> None:
        """Raises unless the checkpoint holds tensors of exactly these names and shapes."""
        saved = self.shapes()
        wanted = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if unmatched := saved.items() ^ wanted.items():
            name, _ = min(unmatched)
            raise UserError(
                f"{self.path} does not fit this model: {name} is {saved.get(name, 'absent')} there "
                f"and {wanted.get(name, 'absent')} here. Use the run's own model, or another --out."
            )

    def read(self, names: Iterable[str]) -> Iterator["Tensor"]:
        # pread, because the pages of a mapped file would all count towards this process's memory.
        with safe_open(self.path, framework="pt", backend="pread") as file:
            yield from map(file.get_tensor, names)

    def mapped(self, name: str) -> NDArray[np.float32]:
        """Maps a tensor from the file, so that the system may drop its pages whenever it needs room."""
        # The library would map the whole file, which fails if that is larger than the machine's memory.
        with self.path.open("rb") as file:
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
            start = file.tell() + entry["data_offsets"][0]
        return np.memmap(self.path, np.float32, "c", start, tuple(entry["shape"]))


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path

    def files(self) -> list[tuple[int, Path]]:
        """Each checkpoint's step and path, newest first."""
        found = ((step_of(path), path) for path in self.folder.glob("step-*"))
        return sorted(((step, path) for step, path in found if step is not None), reverse=True)

    def save(
        self, step: int, tensors: Mapping[str, "Tensor"], state: Mapping[str, Any], values: Iterable["Tensor"]
    ) -> Checkpoint:
        """`tensors` give names, shapes and types. Their `values` are written as they come, and not held."""
        earlier = [path for other, path in self.files() if other < step]
        for path in earlier[1:]:  # before writing, so that the disk needs room for two and not three
            path.unlink()

        with durable.scratch_folder(self.folder / _SCRATCH) as scratch:
            written, checksum = scratch / "checkpoint", 0
            with written.open("wb") as file:
                for block in itertools.chain([_header(tensors, state)], map(_bytes_of, values)):
                    file.write(block)
                    checksum = zlib.crc32(block, checksum)
            target = self.folder / _name(step, checksum)
            durable.publish(written, target)
        durable.sync(self.folder.parent)

        for other, path in self.files():
            if other == step and path != target:
                path.unlink()
        return Checkpoint(target, step, dict(state))

    def newest_whole(self) -> Checkpoint | None:
        for step, path in self.files():
            if checkpoint := Checkpoint.if_whole(path, step):
                return checkpoint
            logger.warning("The checkpoint %s is damaged (its checksum differs), so it is not used.", path)
        return None

    def discard_after(self, step: int) -> None:
        """Remove later checkpoints, and one that a kill left half written."""
        shutil.rmtree(self.folder / _SCRATCH, ignore_errors=True)
        for other, path in self.files():
            if other > step:
                path.unlink()


def step_of(path: Path) -> int | None:
    """Returns the step in a checkpoint's name, and None for any other name."""
    match = _NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def checkpoint_file(model: str | Path) -> Path | None:
    """Returns the file that `model` names or links to, if that is named as a checkpoint is."""
    path = Path(os.path.realpath(expanded(model)))
    return None if step_of(path) is None else path


def _header(tensors: Mapping[str, "Tensor"], state: Mapping[str, Any]) -> bytes:
    """Builds a safetensors header. The library's own writer needs every tensor in memory at once."""
    entries: dict[str, Any] = {"__metadata__": {"state": json.dumps(dict(state))}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        kind = _TYPE_NAMES[str(tensor.dtype)]
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(tensor: "Tensor") -> Any:
    return tensor.detach().cpu().contiguous().numpy().data


def _name(step: int, checksum: int) -> str:
    return f"step-{step:06d}-{checksum:08x}.safetensors"


def _checksum(contents: Path) -> int:
    checksum = 0
    with contents.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


RECORD = "saved_by_posttrain.json"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_TENSORS_COMPARED = 8


@dataclass(frozen=True)
class _SaveRecord:
    step: int | None
    files: dict[str, str | None]
    """Each file's SHA-256, which tells whether the user has edited it. Weights have none."""
    saved_as: str = "model"
    """The folder's name in the run, which tells `best/` from a copy of `model/` that was given its name."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder from release 0.1.0, or one whose record is gone or damaged."""
        try:
            return TypeAdapter(cls).validate_json((folder / RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None


class SavedModel:
    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._path = Path(os.path.realpath(path)) if path.is_symlink() else path

    def folder(self) -> Path | None:
        """Returns the folder that holds the model, even if a kill came in the middle of replacing it."""
        return next(filter(Path.is_dir, (self._path, durable.previous(self._path))), None)

    def recorded_step(self) -> int | None:
        """None unless a run wrote the folder, under this name."""
        record = self._own_record()
        return record.step if record else None

    def is_foreign(self) -> bool:
        """Whether its place is taken by something that no run wrote there."""
        is_empty = self._path.is_dir() and not any(self._path.iterdir())
        return self._path.exists() and not is_empty and not self._own_record()

    def discard(self) -> None:
        """Deletes our files. The record goes last, and stays if the user has files there."""
        self._delete_own_files(self._path)
        if {*self._path.iterdir()} - {self._path / RECORD}:
            durable.write_text(self._path / RECORD, json.dumps(vars(_SaveRecord(None, {}, self._name))))
        else:
            (self._path / RECORD).unlink()
            self._path.rmdir()

    def _own_record(self) -> _SaveRecord | None:
        record = _SaveRecord.read(folder) if (folder := self.folder()) else None
        return record if record and record.saved_as == self._name else None

    def settle(self) -> None:
        durable.settle_folder(self._path, self._retire)

    @contextmanager
    def replacing(self, step: int | None) -> Iterator[Path]:
        with durable.replacing_folder(self._path, self._retire) as folder:
            yield folder
            written = sorted(filter(Path.is_file, folder.rglob("*")))
            files = {each.relative_to(folder).as_posix(): _digest(each) for each in written}
            (folder / RECORD).write_text(json.dumps(vars(_SaveRecord(step, files, self._name)), indent=2))

    def step(self, checkpoints: CheckpointStore, otherwise: int | None) -> int | None:
        """Returns its weights' step: None if they match no checkpoint, or `otherwise` if it is unknown."""
        if not (folder := self.folder()):
            return otherwise
        if record := _SaveRecord.read(folder):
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
        self._delete_own_files(old)
        for path in sorted({*old.iterdir()} - {old / RECORD}):
            names = itertools.chain([path.name], (f"{path.name}.yours-{n}" for n in itertools.count(1)))
            name = next(name for name in names if not os.path.lexists(self._path / name))
            path.rename(self._path / name)
            if name != path.name:
                logger.warning("%s was written anew. Your version is now %s.", self._path / path.name, name)
        (old / RECORD).unlink(missing_ok=True)
        old.rmdir()

    def _delete_own_files(self, old: Path) -> None:
        for path in self._own_files(old):
            path.unlink()
            if path.parent != old and not any(path.parent.iterdir()):
                path.parent.rmdir()

    def _own_files(self, old: Path) -> list[Path]:
        if record := _SaveRecord.read(old):
            # The record only selects from what is in the folder, so an edited one cannot reach outside it.
            present = {each.relative_to(old).as_posix(): each for each in old.rglob("*") if each.is_file()}
            names = present.keys() & record.files.keys()
            return [present[name] for name in names if _digest(present[name]) == record.files[name]]
        new = _SaveRecord.read(self._path)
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
    """Hashes a tensor's values in sorted order, because saving transposes some tensors."""
    with safe_open(path, framework="np", backend="pread") as file:
        return hashlib.sha256(np.sort(file.get_tensor(name), axis=None).tobytes()).digest()
