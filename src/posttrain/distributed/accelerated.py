"""What we take from Accelerate: the process group, and its trackers."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed.nn  # if imported later, its default arguments would keep the group from ever ending
from accelerate import PartialState, tracking


def start_process_group(timeout: timedelta) -> None:
    """One that carries tensors of either device. Each process takes the GPU of its local rank."""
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
