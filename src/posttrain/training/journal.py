"""The run folder as every process sees it. Only the leader touches it, so no file system need be shared."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import torch

from posttrain.config import TrainingSettings
from posttrain.config.base import defaults_of, flag
from posttrain.core.errors import UserError
from posttrain.distributed import RankZeroResource, current_group
from posttrain.learner import Learner
from posttrain.model.saving import adopt_sampling
from posttrain.policy import Policy
from posttrain.runs import Checkpoint, Released, RunFolder
from posttrain.training import trackers

Metrics = dict[str, Any]

# These say where something is, or how to get at it. What they lead to is fingerprinted.
_FINGERPRINTED = ("model", "vision_tower", "reward", "reward_timeout", "encoding")


class Logged(Protocol):
    def logged(self) -> Mapping[str, Any]: ...


Record = Callable[[Metrics, Sequence[Logged]], None]


@dataclass(frozen=True)
class Journal:
    """Every process makes every call."""

    folder: RankZeroResource[RunFolder]
    settings: TrainingSettings
    path: Path
    model_path: Path

    @classmethod
    @contextmanager
    def open(
        cls,
        out: str,
        settings: TrainingSettings,
        fingerprints: Mapping[str, str],
        may_change: Collection[str],
        command: str,
        released: Released | None = None,
    ) -> Iterator[Self]:
        """Only the leader calls `released`, so it must not wait for the other processes."""
        may_change = {*may_change, *_FINGERPRINTED}
        group, resolved = current_group(), settings.model_dump()
        group.require_same({flag(name): value for name, value in resolved.items()} | dict(fingerprints))
        group.on_rank_zero(lambda: trackers.require_installed(settings))
        with group.delegate(
            lambda: RunFolder.open(
                out, resolved, fingerprints, may_change, command, released, defaults_of(settings)
            )
        ) as folder:
            yield cls(folder, settings, *folder.do(lambda run: (run.path, run.model_path)))

    def latest(self) -> Checkpoint | None:
        return self.folder.do(RunFolder.latest)

    def resume(self) -> Checkpoint | None:
        return self.folder.do(RunFolder.resume)

    def metrics(self) -> list[Metrics]:
        return self.folder.do(RunFolder.metrics)

    def note_rejected(self, rows: Sequence[object]) -> None:
        self.folder.do(lambda run: run.note_rejected(rows))

    @contextmanager
    def tracking(self, first_step: int) -> Iterator[Record]:
        """Yield what records a step, in the folder and with any trackers."""
        group = self.folder.group
        with group.delegate(lambda: trackers.Trackers.open(self.settings, self.path, first_step)) as tracked:

            def record(metrics: Metrics, samples: Sequence[Logged]) -> None:
                self.folder.do(lambda run: run.record(metrics, [sample.logged() for sample in samples]))
                tracked.do(lambda each: each.log(metrics))

            yield record

    def save_checkpoint(self, step: int, learner: Learner, state: Mapping[str, Any]) -> Checkpoint:
        """The tensors go from their owners to the file one at a time, so it is the same for any team."""
        self.folder.group.barrier()
        values = learner.collect()
        try:
            if run := self.folder.held:
                saved = run.save_checkpoint(step, learner.state(), state, values)
        except UserError:
            _exhaust(values)  # the others cannot hear of a full disk until they have sent everything
            raise
        _exhaust(values)
        return self.folder.do(lambda _: saved)

    def load_checkpoint(self, checkpoint: Checkpoint, learner: Learner) -> None:
        tensors = learner.state()
        self.folder.do(lambda _: checkpoint.require_fit(tensors))
        learner.distribute(checkpoint.read(tensors.keys()) if self.folder.held else tensors.values())

    def save_model(self, policy: Policy, learner: Learner, latest: Checkpoint) -> None:
        """Sharded masters are read from the `latest` checkpoint, which must be of this step."""

        def save(run: RunFolder) -> None:
            adopt_sampling(policy.network.model, self.settings.model_dump())
            masters = learner.with_all_masters(lambda name: torch.from_numpy(latest.mapped(name)))
            with masters, run.replacing_model() as folder:
                policy.save(folder)

        self.folder.do(save)


def _exhaust(values: Iterator[object]) -> None:
    for _ in values:
        pass
