"""The folder that a training command writes to, and resumes from."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded
from posttrain.runs.checkpoints import Checkpoint, CheckpointStore, SavedModel
from posttrain.runs.output import Manifest, OutputFolder, StepLog, is_finished

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_MODEL, _METRICS, _CHECKPOINTS = "model", "metrics.jsonl", "checkpoints"


class RunFolder(OutputFolder):
    """Use `RunFolder.open`, call `resume`, and then for each step `record` before `save_checkpoint`."""

    def __init__(self, out: str | Path, manifest: Manifest) -> None:
        super().__init__(out, manifest)
        self.model_path = self.path / _MODEL
        self._model = SavedModel(self.model_path)
        self._metrics = StepLog(self.path / _METRICS)
        self._samples = StepLog(self.path / "samples.jsonl")
        self._checkpoints = CheckpointStore(self.path / _CHECKPOINTS)
        self._cached_latest: list[
            Checkpoint | None
        ] = []  # a checksum takes long, so `latest` keeps its answer
        self._cut_due: int | None = None  # the step that the next write first cuts the folder back to

    def latest(self) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, and changes nothing in the folder."""
        if not self._cached_latest:
            with explaining_storage_errors(f"resume from {self.path}"):
                self._cached_latest.append(self._checkpoints.newest_whole())
        return self._cached_latest[0]

    def resume(self) -> Checkpoint | None:
        """Continue from `latest`, or from the start if there is none.

        The logs are cut back to it only at the first write, so a command that is refused changes nothing.
        """
        checkpoint = self.latest()
        with explaining_storage_errors(f"resume from {self.path}"):
            if checkpoint is None and (self._manifest.saved_model or self._model.folder()):
                raise UserError(
                    f"{self.path} holds a finished run whose checkpoints are gone or damaged, so it cannot "
                    f"continue. To train its model further, use --model {self.path} with another --out."
                )
            if checkpoint is None and not self._metrics.is_empty():
                logger.warning("%s has no checkpoint to resume from, so the run starts again.", self.path)
            self._cut_due = checkpoint.step if checkpoint else -1
            self.metrics()  # a damaged line is better named now than after the training
        return checkpoint

    def record(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]] = ()) -> None:
        """Log one step. `metrics` holds its `step`, and the samples are given the same one."""
        step = metrics["step"]
        with self._writing(f"the logs of step {step}"):
            self._samples.append({"step": step, **sample} for sample in samples)
            self._metrics.append([metrics])

    def metrics(self) -> list[dict[str, Any]]:
        return self._metrics.read() if self._cut_due is None else self._metrics.read_through(self._cut_due)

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
            step = max((step for step, _ in self._checkpoints.files()), default=None)
            with self._model.replacing(step) as folder:
                yield folder
            self._manifest = replace(self._manifest, saved_model=True)
            self._write_manifest()

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        with super()._writing(what):
            self._cached_latest.clear()
            if self._cut_due is not None:
                self._model.settle()
                self._checkpoints.discard_after(self._cut_due)
                self._metrics.cut_after(self._cut_due)
                self._samples.cut_after(self._cut_due)
                self._cut_due = None
            yield

    def _has_work(self) -> bool:
        has_logs = not (self._metrics.is_empty() and self._samples.is_empty())
        return has_logs or bool(self._checkpoints.files()) or bool(self._model.folder())


def resolve_model(model: str | Path) -> str:
    """The `model/` of a run folder. Any other folder, or a Hub id, comes back as it is."""
    folder = expanded(model)
    with explaining_storage_errors("read --model"):
        if Manifest.read(folder) is None:
            return str(model)
        if saved := SavedModel(folder / _MODEL).folder():
            return str(saved)
    raise UserError(f"The run in {folder} has no model/ folder. Run its command again to finish it.")


def run_of(model: str | Path) -> tuple[Path, Manifest] | None:
    """The run that `model` names, by its folder or by the `model/` in it. None for any other model."""
    folder = expanded(model)
    with explaining_storage_errors(f"read {folder}"):
        spellings = (folder, folder.resolve()) if folder.is_dir() else ()
        for candidate in (folder, *(each.parent for each in spellings if each.name == _MODEL)):
            if manifest := Manifest.read(candidate):
                return candidate, manifest
    return None


def trained_settings(model: str | Path) -> dict[str, Any]:
    """The settings of a run, given its folder or its `model/`; empty for any other model."""
    run = run_of(model)
    return run[1].settings if run else {}


@dataclass(frozen=True)
class Steps:
    """The steps that a run has saved and logged. They differ after a kill, as `model/` is saved only on a
    stop.
    """

    saved: int | None
    """The step of the weights in `model/`. None if it cannot be told."""
    logged: int

    @classmethod
    def of(cls, folder: Path, manifest: Manifest) -> Self:
        with explaining_storage_errors(f"read {folder}"):
            last = StepLog(folder / _METRICS).last()
            logged = last.get("step", 0)
            assumed = logged if is_finished(manifest.settings, logged, last.get("epoch") or 0) else None
            return cls(
                SavedModel(folder / _MODEL).step(CheckpointStore(folder / _CHECKPOINTS), assumed), logged
            )

    def warning(self) -> str | None:
        if not self.logged or self.saved == self.logged:
            return None
        held = "may be from an earlier step" if self.saved is None else f"are those of step {self.saved:,}"
        return f"The run's logs end at step {self.logged:,}, but the weights in its model/ {held}."
