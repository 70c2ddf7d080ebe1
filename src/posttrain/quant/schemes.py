"""How many bits each part of a forward pass gets."""

from dataclasses import dataclass

import torch

from posttrain.kernels import FP8


@dataclass(frozen=True)
class Scheme:
    weight_bits: int
    activation_bits: int
    integer_backward: bool
    """Whether the backward pass runs on integer products and 16-bit kept activations, or all in fp32."""
    on_masters: bool = False
    """Torch multiplies by the masters. No copy is packed, and a result's last bits depend on the batch."""
    floating: bool = False
    """The 8 bits are floats, except in the head."""

    @property
    def body_bits(self) -> int:
        return FP8 if self.floating else self.weight_bits

    @property
    def head_bits(self) -> int:
        return max(self.weight_bits, 8)

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float32 if self.weight_bits == 32 else torch.float16


FULL_PRECISION = Scheme(32, 32, integer_backward=False)
UNPACKED = Scheme(32, 32, integer_backward=False, on_masters=True)
SCHEMES = {
    "w8a16": Scheme(8, 16, integer_backward=True),
    "w4a16": Scheme(4, 16, integer_backward=True),
    "w8a8": Scheme(8, 8, integer_backward=True),
    "w4a8": Scheme(4, 8, integer_backward=True),
    "fp8": Scheme(8, 8, integer_backward=True, floating=True),
    "none": FULL_PRECISION,
}
CPU_SCHEMES = {name: scheme for name, scheme in SCHEMES.items() if not scheme.floating}


def fastest_scheme(quant: str) -> Scheme:
    """For work that has no sampler to agree with."""
    return UNPACKED if quant == "none" else SCHEMES[quant]
