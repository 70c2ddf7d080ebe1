"""The folder that a training command writes to, and resumes from."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from torch import Tensor

from posttrain.core import strict_json
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core import durable
from posttrain.runs.checkpoints import Checkpoint, CheckpointStore
from posttrain.runs.logs import StepLog
from posttrain.runs.manifest import CONFIG, MANIFEST, Manifest

logger = logging.getLogger(__name__)

_MODEL = "model"
_LOCK = ".lock"
# A folder with only these is empty: a killed start, a file browser or the file system put them there.
_LITTER = {_LOCK, durable.partial(Path(MANIFEST)).name, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class RunFolder:
    """Use `RunFolder.open`, call `resume`, and then for each step `record` before `save_checkpoint`."""

    def __init__(self, out: str | Path, manifest: Manifest) -> None:
        self.path = Path(out).expanduser()
        self.model_path = self.path / _MODEL
        self._manifest = manifest
        self._written_manifest: Manifest | None = None
        self._metrics = StepLog(self.path / "metrics.jsonl")
        self._samples = StepLog(self.path / "samples.jsonl")
        self._checkpoints = CheckpointStore(self.path / "checkpoints")

    @classmethod
    @contextmanager
    def open(
        cls,
        out: str | Path,
        settings: Mapping[str, Any],
        fingerprints: Mapping[str, str],
        may_change: Collection[str] = (),
    ) -> Iterator[Self]:
        """Lock `out`, and start a run there or join the same one. `out` itself may always change."""
        run = cls(out, Manifest(json.loads(strict_json.dumps(settings)), dict(fingerprints)))
        may_change = {"out", *may_change}
        with ExitStack() as stack:
            with explaining_storage_errors(f"use --out {run.path}"):
                run._same_run(may_change)  # before the lock too, which would leave a file in a refused folder
                stack.enter_context(_locked(run.path))
                if stored := run._same_run(may_change):
                    run._manifest = replace(run._manifest, saved_model=stored.saved_model)
                    durable.settle_folder(run.model_path)
                else:
                    run._write_manifest()
            yield run

    @classmethod
    def stored_settings(cls, out: str | Path) -> dict[str, Any]:
        """The settings of the run in `out`; empty if none has recorded anything there."""
        with explaining_storage_errors(f"use --out {out}"):
            stored = cls(out, Manifest({}, {}))._stored_run()
        return stored.settings if stored else {}

    def resume(self) -> Checkpoint | None:
        """The newest undamaged checkpoint, with the logs cut back to it. With none, the logs restart."""
        with explaining_storage_errors(f"resume from {self.path}"):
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

    def save_checkpoint(self, step: int, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
        """Save tensors that share no memory, and a state that JSON can hold. The last two are kept."""
        with self._writing(f"the checkpoint of step {step}"):
            self._metrics.sync()  # no checkpoint may outlive the log lines that lead up to it
            self._samples.sync()
            self._checkpoints.save(step, tensors, state)

    @contextmanager
    def replacing_model(self) -> Iterator[Path]:
        """Yield an empty folder that becomes `model/` if the block succeeds. Save a checkpoint first."""
        with self._writing("the model"):
            with durable.replacing_folder(self.model_path) as folder:
                yield folder
            self._manifest = replace(self._manifest, saved_model=True)
            self._write_manifest()

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        with explaining_storage_errors(f"write {what} to {self.path}"):
            self._write_manifest()  # only now, so that a command which is refused later changes nothing
            yield

    def _write_manifest(self) -> None:
        if self._manifest != self._written_manifest:
            self._manifest.write(self.path)
            self._written_manifest = self._manifest

    def _stored_run(self) -> Manifest | None:
        """The run that the folder holds. A start that recorded nothing is none."""
        stored = Manifest.read(self.path)
        if stored is None:
            if self.path.exists() and not self.path.is_dir():
                raise UserError(f"--out {self.path} is a file. Name a new or empty folder.")
            if self.path.exists() and any(entry.name not in _LITTER for entry in self.path.iterdir()):
                raise UserError(
                    f"--out {self.path} is not empty and holds no run. Name a new or empty folder."
                )
            return None
        has_logs = not (self._metrics.is_empty() and self._samples.is_empty())
        has_weights = self._checkpoints.files() or self.model_path.exists()
        return stored if has_logs or has_weights else None

    def _same_run(self, may_change: Collection[str]) -> Manifest | None:
        stored = self._stored_run()
        if stored and (changes := self._manifest.changes_from(stored, may_change)):
            listed = "".join(f"  {change}\n" for change in changes)
            raise UserError(
                f"{self.path} holds a different run:\n{listed}Use another --out for a new run. "
                f"To resume this one, use its data and its settings, which are in {self.path / CONFIG}."
            )
        return stored


def resolve_model(model: str | Path) -> str:
    """The `model/` of a run folder. Any other folder, or a Hub id, comes back as it is."""
    folder = Path(model).expanduser()
    with explaining_storage_errors("read --model"):
        if Manifest.read(folder) is None:
            return str(model)
        for candidate in (folder / _MODEL, durable.previous(folder / _MODEL)):
            if candidate.is_dir():
                return str(candidate)
    raise UserError(f"The run in {folder} has no model/ folder. Run its command again to finish it.")


def trained_settings(model: str | Path) -> dict[str, Any]:
    """The settings of a run folder; empty for any other model."""
    manifest = Manifest.read(Path(model).expanduser())
    return manifest.settings if manifest else {}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create --out {folder}: {error.strerror}. Name another folder.") from None
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another command is using {folder}. Wait for it, or use another --out.") from None
    with lock:
        yield
