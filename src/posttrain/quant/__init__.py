"""Master weights, their low-bit copies, and straight-through gradients between the two."""

from posttrain.quant.matrix import Matrix
from posttrain.quant.schemes import FULL_PRECISION, SCHEMES, UNPACKED, Scheme
from posttrain.quant.spread import spread_masters
from posttrain.quant.weights import LowRank, Weight, gradient_of

__all__ = [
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
