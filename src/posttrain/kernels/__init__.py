"""Back ends that keep the kernel contract: a token's result depends only on its own sequence."""

from posttrain.kernels.choice import backend, backends, on
from posttrain.kernels.contract import (
    BLOCK,
    FP8,
    GROUP,
    OFFSET_STEPS,
    Activation,
    AdamWStep,
    Attention,
    Backend,
    DenseLayer,
    FusedLayer,
    Norm,
    Packed,
    Rounding,
    round_up,
)

__all__ = [
    "BLOCK",
    "FP8",
    "GROUP",
    "OFFSET_STEPS",
    "Activation",
    "AdamWStep",
    "Attention",
    "Backend",
    "DenseLayer",
    "FusedLayer",
    "Norm",
    "Packed",
    "Rounding",
    "backend",
    "backends",
    "on",
    "round_up",
]
