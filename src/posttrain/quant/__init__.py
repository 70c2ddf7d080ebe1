"""Master weights, their low-bit copies, and straight-through gradients between the two."""

from posttrain.quant.matrix import Matrix
from posttrain.quant.schemes import CPU_SCHEMES, FULL_PRECISION, SCHEMES, UNPACKED, Scheme
from posttrain.quant.spread import spread_masters
from posttrain.quant.weights import LowRank, Weight, gradient_of

__all__ = [
    "CPU_SCHEMES",
    "FULL_PRECISION",
    "SCHEMES",
    "UNPACKED",
    "LowRank",
    "Matrix",
    "Scheme",
    "Weight",
    "gradient_of",
    "spread_masters",
]
