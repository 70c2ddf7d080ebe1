"""Master weights, their low-bit copies, and straight-through gradients between the two."""

from posttrain.quant.matrix import Matrix
from posttrain.quant.schemes import CPU_SCHEMES, FULL_PRECISION, SCHEMES, UNPACKED, Scheme, fastest_scheme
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
    "fastest_scheme",
    "gradient_of",
    "spread_masters",
]
