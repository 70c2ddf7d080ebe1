"""What a run folder says of how its model was trained."""

from dataclasses import dataclass
from typing import Any, Self, get_args

from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.formats import MANIFEST
from posttrain.core.paths import expanded
from posttrain.runs.logs import StepLog
from posttrain.runs.manifest import Manifest, is_finished
from posttrain.settings.common import Quant


@dataclass(frozen=True)
class History:
    command: str
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]

    @classmethod
    def read(cls, model: str) -> Self | None:
        """Of a run folder, or of the `model/` in one. None for any other model."""
        folder = expanded(model)
        with explaining_storage_errors(f"read {folder}"):
            if folder.resolve().name == "model" and folder.is_dir() and not Manifest.read(folder):
                folder = folder.resolve().parent
            if not (manifest := Manifest.read(folder)):
                return None
            if manifest.command not in ("rl", "sft"):
                raise UserError(
                    f"{folder} was made by `posttrain {manifest.command}`, which trains no model."
                )
            if manifest.settings.get("quant") not in get_args(Quant):
                raise UserError(f"{folder / MANIFEST} is damaged: it names no known --quant. Restore it.")
            return cls(manifest.command, manifest.settings, StepLog(folder / "metrics.jsonl").read())

    @property
    def quant(self) -> str:
        return str(self.settings["quant"])

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def notes(self) -> list[str]:
        unit = "step" if self.settings.get("steps") else "epoch"
        done, planned = self.metrics[-1].get(unit, 0) if self.metrics else 0, self.settings.get(f"{unit}s")
        if not planned or is_finished(self.settings, self.last_step, epoch=done):
            return []
        return [
            f"The run has logged {done:g} of its {planned:g} {unit}s. This is the model that it last saved, "
            "which may be older than its last results."
        ]
