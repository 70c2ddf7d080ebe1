"""Master weights, their low-bit copies, and straight-through gradients between the two."""

from posttrain.quant.matrix import LowRank, Matrix, Weight, gradient_of
from posttrain.quant.schemes import CPU_SCHEMES, FULL_PRECISION, SCHEMES, UNPACKED, Scheme, fastest_scheme
from posttrain.quant.spread import spread_masters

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
