"""Top-k and top-p sampling. The tokens that they allow at one position are that position's support.

The sampler stores each support, so that the learner normalises over exactly the same tokens.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from posttrain.kernels import Backend

_WORD = 32


def allowed(backend: Backend, logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Returns a mask [rows, vocabulary]: top-k, then top-p of what is left. Ties at the edge all stay."""
    if top_k is not None and top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p == 1:
        return logits > -torch.inf
    probabilities = backend.softmax(logits / temperature)
    # Tokens under this bound hold less than 1 - top_p between them, so they need not be sorted.
    counts = (probabilities >= (1 - top_p) / logits.shape[1]).sum(1, keepdim=True).clamp_(min=1)
    ranked = probabilities.topk(int(counts.max())).values
    last = torch.minimum((ranked.cumsum(1, dtype=torch.float64) < top_p).sum(1, keepdim=True), counts - 1)
    return probabilities >= ranked.gather(1, last)


def encode(mask: Tensor) -> list[bytes]:
    """Encodes each row of that mask as words of one bit a token. It lists those that are not 0, by place."""
    bits = functional.pad(mask, (0, -mask.shape[1] % _WORD)).view(torch.uint8).unflatten(1, (-1, 8))
    words = (bits * _bit_values(mask.device)).sum(2, dtype=torch.uint8).view(torch.int32)
    rows, places = words.nonzero().unbind(1)
    listed = torch.stack([rows.int(), places.int(), words[rows, places]], 1).cpu().numpy()
    starts = np.searchsorted(listed[:, 0], range(1, len(mask)))
    return [each.tobytes() for each in np.split(listed[:, 1:], starts)]


def restrict(logits: Tensor, supports: Sequence[bytes]) -> Tensor:
    """Sets the logits outside each row's encoded support to -inf. An empty support allows every token."""
    if not any(supports):
        return logits
    (count, vocabulary), device = logits.shape, logits.device
    listed = torch.frombuffer(bytearray().join(supports), dtype=torch.int32).view(-1, 2).to(device)
    lengths = torch.tensor([len(each) // 8 for each in supports]).to(device)
    words = torch.zeros(count, -(-vocabulary // _WORD), dtype=torch.int32, device=device)
    words[torch.repeat_interleave(lengths), listed[:, 0]] = listed[:, 1]
    words[lengths == 0] = -1
    bits = words.view(torch.uint8)[:, :, None] & _bit_values(device)
    return logits.masked_fill(bits.flatten(1)[:, :vocabulary] == 0, -torch.inf)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)
