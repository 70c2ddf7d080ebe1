"""The folder that a training command writes to, and resumes from."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded
from posttrain.runs.checkpoints import Checkpoint, CheckpointStore, SavedModel, step_of
from posttrain.runs.output import Manifest, OutputFolder, StepLog

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_MODEL, _BEST, _METRICS, _CHECKPOINTS = "model", "best", "metrics.jsonl", "checkpoints"


class RunFolder(OutputFolder):
    """Use `RunFolder.open`, call `resume`, and then for each step `record` before `save_checkpoint`."""

    def __init__(self, out: str | Path, manifest: Manifest) -> None:
        super().__init__(out, manifest)
        self.model_path, self.best_path = self.path / _MODEL, self.path / _BEST
        self._model, self._best = SavedModel(self.model_path), SavedModel(self.best_path)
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
    def replacing_model(self, *, out_of_patience: bool = False) -> Iterator[Path]:
        """Yield an empty folder that becomes `model/` if the block succeeds. Save a checkpoint first."""
        with self._writing("the model"):
            step = max((step for step, _ in self._checkpoints.files()), default=None)
            with self._model.replacing(step) as folder:
                yield folder
            ended_at = step if out_of_patience else None
            self._manifest = replace(self._manifest, saved_model=True, out_of_patience_at=ended_at)
            self._write_manifest()

    @contextmanager
    def replacing_best(self, step: int) -> Iterator[Path]:
        """Is `replacing_model` for `best/`. With the step's checkpoint saved first, no kill can undo it."""
        self.require_room_for_best()
        with self._writing("the best model"), self._best.replacing(step) as folder:
            yield folder

    def require_room_for_best(self) -> None:
        with explaining_storage_errors(f"read {self.best_path}"):
            if self._best.is_foreign():
                raise UserError(
                    f"--keep-best would replace {self.best_path}, which this run did not write. "
                    "Move it away, then run the same command again."
                )

    def best_step(self) -> int | None:
        """That of the weights in `best/`, unless there are none or `resume` has gone back before them."""
        step = self._best.recorded_step()
        return None if step is None or (self._cut_due is not None and step > self._cut_due) else step

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        with super()._writing(what):
            self._cached_latest.clear()
            if self._cut_due is not None:
                self._model.settle()
                self._settle_best()
                self._checkpoints.discard_after(self._cut_due)
                self._metrics.cut_after(self._cut_due)
                self._samples.cut_after(self._cut_due)
                self._cut_due = None
            yield

    def _settle_best(self) -> None:
        """`best/` can be ahead of the run only if its checkpoint was damaged or deleted."""
        if (step := self._best.recorded_step()) is None:
            return
        self._best.settle()
        if self.best_step() is None:
            logger.warning(
                "%s is of step %d, which the run has lost, so it is removed.", self.best_path, step
            )
            self._best.discard()

    def _has_work(self) -> bool:
        has_logs = not (self._metrics.is_empty() and self._samples.is_empty())
        return has_logs or bool(self._checkpoints.files()) or bool(self._model.folder())


def resolve_model(model: str | Path) -> str:
    """The `model/` of a run folder. Any other folder, or a Hub id, comes back as it is."""
    folder = expanded(model)
    with explaining_storage_errors("read --model"):
        if Manifest.read(folder) is None:
            return str(_best_folder(folder) or model)
        if saved := saved_model(folder):
            return str(saved)
    raise UserError(f"The run in {folder} has no model/ folder. Run its command again to finish it.")


def saved_model(run: Path) -> Path | None:
    return SavedModel(run / _MODEL).folder()


def _best_folder(folder: Path) -> Path | None:
    """Finds a run's `best/`, even between the two renames that replace it. None for any other folder."""
    if folder.name != _BEST or not Manifest.read(folder.parent):
        return None
    best = SavedModel(folder)
    if best.recorded_step() is None and not best.is_foreign():
        raise UserError(f"The run in {folder.parent} has no best/ model. Only --keep-best saves one.")
    return best.folder()


def _step_in(path: Path) -> int | None:
    """Returns the step of the weights in a run's `best/` or in a checkpoint, and None for any other path."""
    return SavedModel(path).recorded_step() if path.name == _BEST else step_of(path)


def run_of(model: str | Path) -> tuple[Path, Manifest] | None:
    """The run that `model` names, by its folder or by weights in it. None for any other model."""
    folder = expanded(model)
    with explaining_storage_errors(f"read {folder}"):
        spellings = (folder, folder.resolve()) if folder.exists() else (folder,)
        candidates = [folder]
        for each in spellings:
            if step_of(each) is not None:
                candidates.append(each.parent.parent)
            elif (each.name == _MODEL and each.is_dir()) or _step_in(each) is not None:
                candidates.append(each.parent)
        for candidate in candidates:
            if manifest := Manifest.read(candidate):
                return candidate, manifest
    return None


def trained_settings(model: str | Path) -> dict[str, Any]:
    """The settings of a run, given its folder or weights in it; empty for any other model."""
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
    finished: bool
    is_chosen: bool = False
    """Whether the user named the weights of an earlier step, in which case `saved` is that step."""

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, model: str | Path | None = None) -> Self:
        """`model` is the path by which the user named the run."""
        with explaining_storage_errors(f"read {folder}"):
            last = StepLog(folder / _METRICS).last()
            logged = last.get("step", 0)
            finished = manifest.is_finished(logged, last.get("epoch") or 0)
            for spelling in (expanded(model), expanded(model).resolve()) if model else ():
                if (chosen := _step_in(spelling)) is not None:
                    return cls(chosen, logged, finished, is_chosen=True)
            checkpoints, assumed = CheckpointStore(folder / _CHECKPOINTS), logged if finished else None
            return cls(SavedModel(folder / _MODEL).step(checkpoints, assumed), logged, finished)

    def warning(self) -> str | None:
        if self.is_chosen or not self.logged or self.saved == self.logged:
            return None
        held = "may be from an earlier step" if self.saved is None else f"are those of step {self.saved:,}"
        return f"The run's logs end at step {self.logged:,}, but the weights in its model/ {held}."
