"""A checkpoint is one safetensors file, with the loop's state in its header and its checksum in its name."""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from posttrain.core import durable
from posttrain.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_NAME = re.compile(r"step-(\d+)-[0-9a-f]{8}\.safetensors")
_SCRATCH = ".partial"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]

    def load_into(self, tensors: Mapping[str, "Tensor"]) -> None:
        """Fill `tensors` in place, holding one extra tensor at a time. They must be those that were saved."""
        # pread, because the pages of a mapped file would all count towards this process's memory.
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
            for name, tensor in tensors.items():
                tensor.detach().copy_(file.get_tensor(name))


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path

    def files(self) -> list[tuple[int, Path]]:
        """Each checkpoint's step and path, newest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def save(self, step: int, tensors: Mapping[str, "Tensor"], state: Mapping[str, Any]) -> None:
        from safetensors.torch import save_file  # commands that only read a folder need no torch

        header = {"state": json.dumps(dict(state))}
        earlier = [path for other, path in self.files() if other < step]
        for path in earlier[1:]:  # before writing, so that the disk needs room for two and not three
            path.unlink()

        with durable.scratch_folder(self.folder / _SCRATCH) as scratch:
            written = scratch / "checkpoint"
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, written, header)
            written.chmod(scratch.stat().st_mode & 0o666)  # safetensors ignores the umask
            target = self.folder / _name(step, written)
            durable.publish(written, target)
        durable.sync(self.folder.parent)

        for other, path in self.files():
            if other == step and path != target:
                path.unlink()

    def newest_whole(self) -> Checkpoint | None:
        for step, path in self.files():
            if path.name == _name(step, path):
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


def _name(step: int, contents: Path) -> str:
    checksum = 0
    with contents.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"step-{step:06d}-{checksum:08x}.safetensors"
