"""Top-k and top-p sampling. The tokens that they allow at one position are that position's support.

The sampler stores each support, so that the learner normalises over exactly the same tokens.
"""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from posttrain.kernels import Backend


def allowed(backend: Backend, logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Returns a mask [rows, vocabulary]: top-k, then top-p of what is left. Ties at the edge all stay."""
    if top_k is not None and top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p == 1:
        return logits > -torch.inf
    probabilities = backend.softmax(logits / temperature)
    return probabilities >= logits.new_tensor([[_edge(row, top_p)] for row in probabilities.cpu().numpy()])


def _edge(probabilities: NDArray[np.float32], top_p: float) -> float:
    # Tokens under this bound hold less than 1 - top_p between them, so they need not be sorted.
    bound = min((1 - top_p) / len(probabilities), probabilities.max())
    ranked = np.sort(probabilities[~(probabilities < bound)])[::-1]  # a NaN stays, for the sampler to report
    return float(ranked[min(int(np.searchsorted(ranked.cumsum(dtype=np.float64), top_p)), len(ranked) - 1)])


def encode(row: Tensor) -> bytes:
    """Compresses one row of that mask, at one bit for each token of the vocabulary."""
    return zlib.compress(np.packbits(row.numpy()).tobytes(), level=1)


def restrict(logits: Tensor, supports: Sequence[bytes]) -> Tensor:
    """Sets the logits outside each row's encoded support to -inf. An empty support allows every token."""
    if not any(supports):
        return logits
    hidden = np.zeros(logits.shape, dtype=bool)
    for row, support in zip(hidden, supports, strict=True):
        if support:
            row[:] = np.unpackbits(np.frombuffer(zlib.decompress(support), np.uint8), count=len(row)) == 0
    return logits.masked_fill(torch.from_numpy(hidden).to(logits.device), -torch.inf)
