"""A model's calibrated 4-bit rounding, and the file beside its weights that holds it."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file

from posttrain.core.errors import explaining_storage_errors
from posttrain.kernels import GROUP, Rounding
from posttrain.model import patch

CALIBRATION = "calibration.posttrain"
"""It is a safetensors file, under a name that vLLM and others will not take for weights."""


@dataclass(frozen=True)
class Calibration:
    roundings: Mapping[str, Rounding]
    """By the name of each weight."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The file is mapped, and takes memory only as it is used."""
        if not (folder / CALIBRATION).is_file():
            return None
        stored = load_file(folder / CALIBRATION)
        names = {name.rpartition("/")[0] for name in stored}
        return cls({name: Rounding(stored[f"{name}/scales"], stored[f"{name}/offsets"]) for name in names})

    def write(self, path: Path) -> None:
        parts = {
            f"{name}/{key}": part
            for name, each in self.roundings.items()
            for key, part in each._asdict().items()
        }
        save_file(parts, path)
        if neighbour := next(path.parent.glob("*.json"), None):  # safetensors ignores the umask.
            shutil.copymode(neighbour, path)

    def on_disk(self) -> Self:
        """Returns a copy that takes no memory until it is read. Its file has no name, and goes with it."""
        with (
            explaining_storage_errors("write the calibration to a temporary folder, which TMPDIR sets"),
            tempfile.TemporaryDirectory(prefix="posttrain-") as folder,
        ):
            self.write(Path(folder, CALIBRATION))
            return self.read(Path(folder)) or self

    def attach_to(self, model: Any) -> None:
        """Has `patch.weights_of` give each of the model's matrices its rounding."""
        for name, rounding in self.roundings.items():
            owner, _, parameter = name.rpartition(".")
            module = model.get_submodule(owner)
            experts, outputs, inputs = patch.weights_of(module)[parameter].shape
            groups = -(-inputs // GROUP)
            expected = [
                ((experts, outputs, groups, 1), torch.float16),
                ((experts, outputs, groups, GROUP), torch.int8),
            ]
            if [(part.shape, part.dtype) for part in rounding] != expected:
                raise ValueError(f"its {CALIBRATION} does not fit {name}")
            module.roundings = getattr(module, "roundings", {}) | {parameter: rounding}
