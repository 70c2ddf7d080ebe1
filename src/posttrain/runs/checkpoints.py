"""A checkpoint is one safetensors file, with the loop's state in its header and its checksum in its name."""

import itertools
import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from posttrain.core import durable
from posttrain.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_NAME = re.compile(r"step-(\d+)-[0-9a-f]{8}\.safetensors")
_SCRATCH = ".partial"
_TYPE_NAMES = {"torch.float32": "F32", "torch.int32": "I32", "torch.int64": "I64"}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]

    def require_fit(self, tensors: Mapping[str, "Tensor"]) -> None:
        with safe_open(self.path, framework="pt", backend="pread") as file:
            names = file.keys()
            saved = {name: tuple(file.get_slice(name).get_shape()) for name in names}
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
        """Memory that is the file's, so the system may drop it whenever it needs room."""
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
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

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
            if path.name == _name(step, _checksum(path)):
                with safe_open(path, framework="pt", backend="pread") as file:
                    return Checkpoint(path, step, json.loads(file.metadata()["state"]))
            logger.warning("The checkpoint %s is damaged (its checksum differs), so it is not used.", path)
        return None

    def discard_after(self, step: int) -> None:
        """Remove later checkpoints, and one that a kill left half written."""
        shutil.rmtree(self.folder / _SCRATCH, ignore_errors=True)
        for other, path in self.files():
            if other > step:
                path.unlink()


def _header(tensors: Mapping[str, "Tensor"], state: Mapping[str, Any]) -> bytes:
    """That of the safetensors format. The library's own writer needs every tensor in memory at once."""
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
