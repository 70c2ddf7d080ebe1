"""Whether a low-bit format can hold a model."""

from collections.abc import Collection
from typing import Any

from posttrain.exporting.matrices import body_of
from posttrain.kernels import GROUP
from posttrain.quant import Scheme


class Unsupported(Exception):
    """Why the format cannot hold this model, as a clause."""


def require_family(config: Any, families: Collection[str]) -> None:
    if config.model_type not in families:
        raise Unsupported(f"it is a {config.model_type} model, not one of {', '.join(families)}")


def require_whole_groups(skeleton: Any, scheme: Scheme) -> None:
    """Our kernels pad a row's last group. No file format does."""
    for matrix in body_of(skeleton, scheme):
        if (inputs := matrix.weight.shape[2]) % GROUP:
            raise Unsupported(f"{matrix.name} has {inputs} inputs, which is not a multiple of {GROUP}")
