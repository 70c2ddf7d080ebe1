"""The singular values of a gradient ΔᵀX, from its two factors. Each has one row for each token."""

from collections.abc import Sequence

import torch
from torch import Tensor


def singular_values(deltas: Sequence[Tensor], input: Tensor) -> list[Tensor]:
    """For each of several products that read one input."""
    if len(input) < input.shape[1]:
        # With Xᵀ = QR, Q only rotates, so ΔᵀRᵀ has the same spectrum and is as narrow as the row is short.
        input = torch.linalg.qr(input.T, mode="r").R.T
    return [_by_gram(delta.T @ input) for delta in deltas]


def nuclear_norm(values: Tensor) -> float:
    return float(values.sum())


def effective_rank(values: Tensor) -> float:
    """Of a gradient of zero, 0."""
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.any() else 0.0


def _by_gram(matrix: Tensor) -> Tensor:
    """Several times faster than an SVD. Squaring halves the digits, so fp32 would be some 5% off."""
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
    return torch.linalg.eigvalsh(wide @ wide.T).clamp(min=0).sqrt()
