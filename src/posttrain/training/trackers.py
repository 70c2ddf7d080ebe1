"""Copies each step's numbers to TensorBoard or Weights & Biases. metrics.jsonl stays the record."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from os import environ
from pathlib import Path
from typing import Any, Self

from posttrain.config import TrainingSettings
from posttrain.core import durable
from posttrain.core.errors import UserError


def require_installed(settings: TrainingSettings) -> None:
    for name in settings.log_to:
        if find_spec(name) is None:
            raise UserError(f"--log-to {name} needs its package. Run `pip install {name}`.")


@dataclass(frozen=True)
class Trackers:
    started: list[Any]

    @classmethod
    @contextmanager
    def open(cls, settings: TrainingSettings, out: Path, first_step: int) -> Iterator[Self]:
        with ExitStack() as stack:
            started = []
            for name in dict.fromkeys(settings.log_to):
                started.append(_start(name, settings, out, first_step))
                stack.callback(started[-1].finish)
            yield cls(started)

    def log(self, metrics: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        step = numbers.pop("step")
        for tracker in self.started:
            tracker.log(numbers, step=step)


def _start(name: str, settings: TrainingSettings, out: Path, first_step: int) -> Any:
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
