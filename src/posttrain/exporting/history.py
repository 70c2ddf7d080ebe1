"""What a run folder says of how its model was trained."""

from dataclasses import dataclass
from typing import Any, Self, get_args

from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.formats import MANIFEST
from posttrain.runs import Steps, run_of
from posttrain.runs.logs import StepLog
from posttrain.runs.manifest import is_finished
from posttrain.settings.common import Quant


@dataclass(frozen=True)
class History:
    command: str
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    steps: Steps

    @classmethod
    def read(cls, model: str) -> Self | None:
        """Of a run folder, or of the `model/` in one. None for any other model."""
        if not (run := run_of(model)):
            return None
        folder, manifest = run
        if manifest.command not in ("rl", "sft"):
            raise UserError(f"{folder} was made by `posttrain {manifest.command}`, which trains no model.")
        if manifest.settings.get("quant") not in get_args(Quant):
            raise UserError(f"{folder / MANIFEST} is damaged: it names no known --quant. Restore it.")
        with explaining_storage_errors(f"read {folder}"):
            metrics = StepLog(folder / "metrics.jsonl").read()
        return cls(manifest.command, manifest.settings, metrics, Steps.of(folder, manifest))

    @property
    def quant(self) -> str:
        return str(self.settings["quant"])

    @property
    def results(self) -> list[dict[str, Any]]:
        """The lines of the log that lead up to the saved weights."""
        saved = self.steps.saved
        return [] if saved is None else [line for line in self.metrics if line["step"] <= saved]

    def notes(self) -> list[str]:
        notes = [stale] if (stale := self.steps.warning()) else []
        unit = "step" if self.settings.get("steps") else "epoch"
        done, planned = self.metrics[-1].get(unit, 0) if self.metrics else 0, self.settings.get(f"{unit}s")
        if planned and not is_finished(self.settings, self.steps.logged, epoch=done):
            notes.append(f"The run has logged {done:g} of its {planned:g} {unit}s.")
        return notes
