"""The only calls into Accelerate, which starts the process group and writes to metric trackers."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed.nn  # if imported later, its default arguments would keep the group from ever ending
from accelerate import PartialState, tracking


def start_process_group(timeout: timedelta) -> None:
    """Starts a group that carries both CPU and GPU tensors. Each process takes the GPU of its local rank."""
    gpu = torch.cuda.is_available()
    PartialState(cpu=not gpu, backend="cpu:gloo,cuda:nccl" if gpu else "gloo", timeout=timeout)


def tensorboard(folder: Path, **options: Any) -> Any:
    return _started(tracking.TensorBoardTracker(folder.name, folder.parent, **options))


def wandb(project: str, **options: Any) -> Any:
    return _started(tracking.WandBTracker(project, **options))


def _started(tracker: Any) -> Any:
    PartialState()  # a tracker's logger refuses to run without one
    tracker.start()
    return tracker
