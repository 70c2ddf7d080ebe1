"""Back ends that keep the kernel contract: a token's result depends only on its own sequence."""

import functools
import logging
import os

from posttrain.core.errors import UserError
from posttrain.kernels.contract import (
    BLOCK,
    GROUP,
    Activation,
    AdamWStep,
    Attention,
    Backend,
    DenseLayer,
    FusedLayer,
    Norm,
    Packed,
    round_up,
)
from posttrain.kernels.reference import ReferenceBackend

__all__ = [
    "BLOCK",
    "GROUP",
    "Activation",
    "AdamWStep",
    "Attention",
    "Backend",
    "DenseLayer",
    "FusedLayer",
    "Norm",
    "Packed",
    "backend",
    "backends",
    "round_up",
]

logger = logging.getLogger(__name__)


@functools.cache
def backends() -> dict[str, Backend]:
    """Every back end that runs here, by name, fastest first."""
    try:
        from posttrain.kernels.cpu import native_backends

        native = native_backends()
    except ImportError as error:
        logger.warning("The native kernels did not load (%s). Reinstall posttrain to build them.", error)
        native = []
    return {each.name: each for each in (*native, ReferenceBackend())}


def backend() -> Backend:
    """The fastest back end, or the one that POSTTRAIN_KERNELS names."""
    return _choose(os.environ.get("POSTTRAIN_KERNELS") or next(iter(backends())))


@functools.cache
def _choose(name: str) -> Backend:
    if name not in backends():
        raise UserError(f"POSTTRAIN_KERNELS is {name!r}, but this machine runs only {', '.join(backends())}.")
    if name in ("cpu-portable", "reference"):
        logger.warning("Running on the %s kernels, which are many times slower than the vector ones.", name)
    return backends()[name]
