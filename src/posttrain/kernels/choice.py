"""Chooses the fastest back end for the device, unless POSTTRAIN_KERNELS names one, and checks it."""

import functools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch

from posttrain.core.errors import UserError
from posttrain.kernels.contract import Backend
from posttrain.kernels.memory import CPU
from posttrain.kernels.reference import ReferenceBackend

logger = logging.getLogger(__name__)


_device = ContextVar("device", default="auto")
_OLDEST_CARD = (8, 0)


_TOLERANCE = 0.02  # 8-bit weights are about 0.005 off
SLOW = ("cpu-portable", "reference", "triton-interpreter")


@contextmanager
def on(device: str) -> Iterator[None]:
    """Models that are loaded within this run on `device`: auto, cpu or cuda."""
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"Unknown device {device!r}. Choose auto, cpu or cuda.")
    token = _device.set(device)
    try:
        backend()  # a device that is not there is refused before any folder is made
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Lower --memory-gb or --micro-batch-tokens, and run the command again."
        ) from None
    finally:
        _device.reset(token)


def backend() -> Backend:
    return _choose(_device.get(), os.environ.get("POSTTRAIN_KERNELS"))


@functools.cache
def backends() -> dict[str, Backend]:
    """Every back end that runs on this processor, by name, fastest first."""
    try:
        from posttrain.kernels.cpu import native_backends

        native = native_backends()
    except ImportError as error:
        logger.warning("The native kernels did not load (%s). Reinstall posttrain to build them.", error)
        native = []
    return {each.name: each for each in (*native, ReferenceBackend())}


@functools.cache
def _choose(device: str, name: str | None) -> Backend:
    chosen = _named(name) if name else _fastest(device)
    if chosen.name in SLOW:
        logger.warning(
            "Running on the %s kernels, which are many times slower than the vector ones.", chosen.name
        )
    return chosen


def _named(name: str) -> Backend:
    if name == "triton":
        return _triton(CPU if os.environ.get("TRITON_INTERPRET") == "1" else _own_card())
    if name not in backends():
        raise UserError(
            f"POSTTRAIN_KERNELS is {name!r}, but this processor runs only {', '.join(backends())}."
        )
    return backends()[name]


def _fastest(device: str) -> Backend:
    if device == "cuda" or (device == "auto" and torch.cuda.is_available()):
        try:
            return _triton(_own_card())
        except UserError as error:
            if device == "cuda":
                raise
            logger.warning("%s Running on the CPU.", error)
    return next(iter(backends().values()))


def _own_card() -> torch.device:
    """Each process of a launch takes the card with its own number."""
    if not torch.cuda.is_available():
        why = "finds none" if torch.version.cuda else "is a build without CUDA"
        raise UserError(
            f"--device cuda needs an NVIDIA GPU, and torch {torch.__version__} {why}. "
            "To go on without one, use --device cpu."
        )
    index, count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > count:
        raise UserError(f"This machine has {count} GPUs, too few for one to each of its processes.")
    if torch.version.hip or torch.cuda.get_device_capability(index) < _OLDEST_CARD:
        raise UserError(
            f"The kernels need an NVIDIA Ampere or later, not {torch.cuda.get_device_name(index)}."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _triton(device: torch.device) -> Backend:
    try:
        from posttrain.kernels.gpu.backend import TritonBackend
    except ImportError as error:
        raise UserError(f"The GPU kernels need Triton 3.6 or later ({error}).") from None
    chosen = TritonBackend(device)
    try:
        _product_error(chosen)
    except (
        Exception
    ) as error:  # Triton builds a launcher with the machine's compiler, which fails in many ways.
        cause = str(error).strip().rpartition("\n")[2]
        raise UserError(
            f"The GPU kernels could not be compiled or run ({cause}). They need a C compiler, Python's "
            "headers and a recent driver. --device cpu needs none of these."
        ) from error
    return chosen


def problems(backend: Backend) -> list[str]:
    """Returns a message for each thing that would make `backend` wrong or slow on this machine."""
    on_processor, threads = backend.device.type == "cpu", torch.get_num_threads()
    found = []
    if not _product_error(backend) < _TOLERANCE:  # NaN fails too
        found.append("The kernels gave a wrong product. Reinstall posttrain, and report it if that stays.")
    if backend.name in SLOW:
        found.append(
            f"The {backend.name} kernels are many times slower than the vector ones, which need AVX2 or "
            "Arm's dot products. If this processor has them, unset POSTTRAIN_KERNELS or reinstall posttrain."
        )
    if on_processor and threads > (psutil.cpu_count() or threads):
        found.append(
            "There are more threads than processors, so they will wait on each other. Lower OMP_NUM_THREADS."
        )
    if shutil.which("nvidia-smi") and not torch.version.cuda:
        found.append("An NVIDIA driver is here, but this build of torch has no CUDA. Install one that has.")
    return found


def _product_error(backend: Backend) -> float:
    weights, input = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0))
    backend.pack([weights.to(backend.device)], packed := backend.allocate(1, 64, 128, 8), 0)
    product, expected = backend.linear(input.to(backend.device), packed, 16).cpu(), input @ weights.T
    return float((product - expected).norm() / expected.norm())
