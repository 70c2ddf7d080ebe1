"""Writes a run's logs, checkpoints and model, and copies its numbers to TensorBoard or Weights & Biases.

Every process makes every call, but only rank 0 touches the folder, so no file system need be shared.
"""

import gc
import secrets
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from os import environ
from pathlib import Path
from typing import Any, Protocol, Self

import torch

from posttrain.config.base import defaults_of, flag
from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.distributed import RankZeroResource, current_group
from posttrain.model.calibration import CALIBRATION, Calibration
from posttrain.model.saving import adopt_sampling
from posttrain.model.source import explaining_load
from posttrain.runs import Checkpoint, Released, RunFolder
from posttrain.train.settings import TrainerSettings
from posttrain.train.trainer import Metrics, Trainer


class Logged(Protocol):
    def logged(self) -> Mapping[str, Any]:
        """Returns its line of samples.jsonl."""


Record = Callable[[Metrics, Sequence[Logged]], None]


@dataclass(frozen=True)
class RunLogger:
    folder: RankZeroResource[RunFolder]
    settings: TrainerSettings
    path: Path
    model_path: Path
    best_path: Path

    @classmethod
    @contextmanager
    def open(
        cls,
        command: str,
        settings: TrainerSettings,
        fingerprints: Mapping[str, str],
        may_change: Collection[str],
        released: Released,
    ) -> Iterator[Self]:
        """Only rank 0 calls `released`, so it must not wait for the other processes."""
        group, out, resolved, defaults = (
            current_group(),
            str(settings.out),
            settings.model_dump(),
            defaults_of(settings),
        )
        group.require_same({flag(name): value for name, value in resolved.items()} | dict(fingerprints))
        group.on_rank_zero(lambda: _require_trackers(settings))
        with group.delegate(
            lambda: RunFolder.open(out, resolved, fingerprints, may_change, command, released, defaults)
        ) as folder:
            yield cls(folder, settings, *folder.do(lambda run: (run.path, run.model_path, run.best_path)))

    def resume(self) -> Checkpoint | None:
        if self.settings.keep_best:
            self.folder.do(RunFolder.require_room_for_best)
        return self.folder.do(RunFolder.resume)

    def best_step(self) -> int | None:
        return self.folder.do(RunFolder.best_step)

    def metrics(self) -> list[Metrics]:
        return self.folder.do(RunFolder.metrics)

    def settle_calibration(self, trainer: Trainer[Any], is_resuming: bool) -> None:
        """A run is calibrated once. Another machine or thread count could choose other levels."""
        path, is_wanted = self.path / CALIBRATION, bool(self.settings.calibration_tokens)

        def write(made: Calibration | None) -> None:
            with explaining_storage_errors(f"write {path}"):
                path.unlink(missing_ok=True)
                if made:
                    with durable.replacing_file(path) as unfinished:
                        made.write(unfinished)

        def read() -> Calibration:
            with explaining_load("--out", str(self.path)):
                if stored := Calibration.read(self.path):
                    return stored
            raise UserError(
                f"{path} is missing, so the run cannot go on. model/ has a copy, if it was saved."
            )

        if not is_resuming:
            self.folder.group.on_rank_zero(partial(write, trainer.calibrate() if is_wanted else None))
            gc.collect()  # This frees the model that was calibrated.
        if is_wanted:
            trainer.source.calibration = self.folder.group.on_rank_zero(read)

    def keep_base(self, trainer: Trainer[Any]) -> None:
        """LoRA adapters are of no use without their base, so one that is only in memory is saved too."""

        def keep(run: RunFolder) -> None:
            if adapters := trainer.policy.network.adapters:
                with explaining_storage_errors(f"write the base model to {run.path}"):
                    adapters.keep_base_in(run.path)

        self.folder.do(keep)

    def note_rejected(self, rows: Sequence[object]) -> None:
        self.folder.do(lambda run: run.note_rejected(rows))

    def note_held_out(self, rows: Sequence[object]) -> None:
        if rows:
            self.folder.do(lambda run: run.write_rows("held_out.jsonl", rows))

    def replace_fingerprints(self, fingerprints: Mapping[str, str]) -> None:
        def write(run: RunFolder) -> None:
            if stored := RunFolder.stored_manifest(run.path):
                replace(stored, fingerprints=dict(fingerprints)).write(run.path)

        self.folder.do(write)

    @contextmanager
    def tracking(self, first_step: int) -> Iterator[Record]:
        """Yields a function that records a step, in the folder and with any trackers."""
        with self.folder.group.delegate(lambda: _tracking(self.settings, self.path, first_step)) as trackers:

            def record(metrics: Metrics, samples: Sequence[Logged]) -> None:
                self.folder.do(lambda run: run.record(metrics, [sample.logged() for sample in samples]))
                numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
                step = numbers.pop("step")
                trackers.do(lambda started: [each.log(numbers, step=step) for each in started])

            yield record

    def save_checkpoint(self, trainer: Trainer[Any]) -> Checkpoint:
        """Tensors go from their owners to the file one at a time, so it is the same for any processes."""
        optimizer = trainer.optimizer
        state = trainer.state() | {"optimizer_steps": optimizer.local.steps}
        # A trainer may change these two, and the checkpoint needs them to serve as a --model.
        tokenizer = trainer.policy.tokenizer
        state |= {"chat_template": tokenizer.hf.chat_template, "stop_ids": sorted(tokenizer.stop_ids)}
        self.folder.group.barrier()
        values = optimizer.collect()
        try:
            if run := self.folder.held:
                saved = run.save_checkpoint(trainer.steps_done, optimizer.state(), state, values)
        except UserError:
            deque(values, 0)  # The others cannot hear of a full disk until they have sent everything.
            raise
        deque(values, 0)
        return self.folder.do(lambda _: saved)

    def load_checkpoint(self, checkpoint: Checkpoint, trainer: Trainer[Any]) -> None:
        optimizer, tensors = trainer.optimizer, trainer.optimizer.state()
        self.folder.do(lambda _: checkpoint.require_fit(tensors))
        optimizer.distribute(checkpoint.read(tensors.keys()) if self.folder.held else tensors.values())
        trainer.steps_done, optimizer.local.steps = checkpoint.step, checkpoint.state["optimizer_steps"]
        trainer.restore(checkpoint)

    def save_model(self, trainer: Trainer[Any], latest: Checkpoint, *, out_of_patience: bool) -> None:
        self._save(trainer, latest, lambda run: run.replacing_model(out_of_patience=out_of_patience))

    def save_best(self, trainer: Trainer[Any], latest: Checkpoint) -> None:
        self._save(trainer, latest, lambda run: run.replacing_best(latest.step))

    def _save(
        self,
        trainer: Trainer[Any],
        latest: Checkpoint,
        replacing: Callable[[RunFolder], AbstractContextManager[Path]],
    ) -> None:
        """Sharded master weights are read from the `latest` checkpoint, which must be of this step."""

        def save(run: RunFolder) -> None:
            adopt_sampling(trainer.policy.network.model, self.settings.model_dump())
            masters = trainer.optimizer.with_all_masters(lambda name: torch.from_numpy(latest.mapped(name)))
            with masters, replacing(run) as folder:
                trainer.policy.save(folder)

        self.folder.do(save)


def _require_trackers(settings: TrainerSettings) -> None:
    for name in settings.log_to:
        if find_spec(name) is None:
            raise UserError(f"--log-to {name} needs its package. Run `pip install {name}`.")


@contextmanager
def _tracking(settings: TrainerSettings, out: Path, first_step: int) -> Iterator[list[Any]]:
    with ExitStack() as stack:
        started = []
        for name in dict.fromkeys(settings.log_to):
            started.append(_start_tracker(name, settings, out, first_step))
            stack.callback(started[-1].finish)
        yield started


def _start_tracker(name: str, settings: TrainerSettings, out: Path, first_step: int) -> Any:
    from posttrain.distributed import accelerated  # slow to import

    if name == "tensorboard":
        return accelerated.tensorboard(out / name, purge_step=first_step)  # hides steps that are taken again
    id_file = out / name / "id"
    if not id_file.is_file():
        id_file.parent.mkdir(exist_ok=True)
        durable.write_text(id_file, secrets.token_hex(8))
    options = {"id": id_file.read_text(), "resume": "allow", "dir": out, "config": settings.model_dump()}
    try:
        return accelerated.wandb(
            environ.get("WANDB_PROJECT", "posttrain"), name=environ.get("WANDB_NAME", out.name), **options
        )
    except Exception as error:  # its own kinds cannot be named without importing it
        raise UserError(
            f"--log-to wandb could not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from error
