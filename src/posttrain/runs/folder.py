"""The folder that a training command writes to, and resumes from."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.paths import expanded
from posttrain.runs.checkpoints import Checkpoint, CheckpointStore
from posttrain.runs.logs import StepLog
from posttrain.runs.manifest import Manifest
from posttrain.runs.output import OutputFolder

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_MODEL = "model"


class RunFolder(OutputFolder):
    """Use `RunFolder.open`, call `resume`, and then for each step `record` before `save_checkpoint`."""

    def __init__(self, out: str | Path, manifest: Manifest) -> None:
        super().__init__(out, manifest)
        self.model_path = self.path / _MODEL
        self._metrics = StepLog(self.path / "metrics.jsonl")
        self._samples = StepLog(self.path / "samples.jsonl")
        self._checkpoints = CheckpointStore(self.path / "checkpoints")

    def resume(self) -> Checkpoint | None:
        """The newest undamaged checkpoint, with the logs cut back to it. With none, the logs restart."""
        with explaining_storage_errors(f"resume from {self.path}"):
            durable.settle_folder(self.model_path)
            checkpoint = self._checkpoints.newest_whole()
            if checkpoint is None and (self._manifest.saved_model or self.model_path.exists()):
                raise UserError(
                    f"{self.path} holds a finished run whose checkpoints are gone or damaged, so it cannot "
                    f"continue. To train its model further, use --model {self.path} with another --out."
                )
            if checkpoint is None and not self._metrics.is_empty():
                logger.warning("%s has no checkpoint to resume from, so the run starts again.", self.path)
            step = checkpoint.step if checkpoint else -1
            self._checkpoints.discard_after(step)
            self._metrics.cut_after(step)
            self._samples.cut_after(step)
            self._metrics.read()  # a damaged line is better named now than after the training
        return checkpoint

    def record(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]] = ()) -> None:
        """Log one step. `metrics` holds its `step`, and the samples are given the same one."""
        step = metrics["step"]
        with self._writing(f"the logs of step {step}"):
            self._samples.append({"step": step, **sample} for sample in samples)
            self._metrics.append([metrics])

    def metrics(self) -> list[dict[str, Any]]:
        return self._metrics.read()

    def save_checkpoint(
        self,
        step: int,
        tensors: Mapping[str, "Tensor"],
        state: Mapping[str, Any],
        values: Iterable["Tensor"] | None = None,
    ) -> Checkpoint:
        """Save tensors, or `values` in their place, and a state that JSON can hold. The last two are kept."""
        with self._writing(f"the checkpoint of step {step}"):
            self._metrics.sync()  # no checkpoint may outlive the log lines that lead up to it
            self._samples.sync()
            return self._checkpoints.save(step, tensors, state, values or tensors.values())

    @contextmanager
    def replacing_model(self) -> Iterator[Path]:
        """Yield an empty folder that becomes `model/` if the block succeeds. Save a checkpoint first."""
        with self._writing("the model"):
            with durable.replacing_folder(self.model_path) as folder:
                yield folder
            self._manifest = replace(self._manifest, saved_model=True)
            self._write_manifest()

    def _has_work(self) -> bool:
        has_logs = not (self._metrics.is_empty() and self._samples.is_empty())
        return has_logs or bool(self._checkpoints.files()) or self.model_path.exists()


def resolve_model(model: str | Path) -> str:
    """The `model/` of a run folder. Any other folder, or a Hub id, comes back as it is."""
    folder = expanded(model)
    with explaining_storage_errors("read --model"):
        if Manifest.read(folder) is None:
            return str(model)
        for candidate in (folder / _MODEL, durable.previous(folder / _MODEL)):
            if candidate.is_dir():
                return str(candidate)
    raise UserError(f"The run in {folder} has no model/ folder. Run its command again to finish it.")


def trained_settings(model: str | Path) -> dict[str, Any]:
    """The settings of a run folder; empty for any other model."""
    manifest = Manifest.read(expanded(model))
    return manifest.settings if manifest else {}
