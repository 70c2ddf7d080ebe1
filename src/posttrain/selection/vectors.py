"""Gives each row a unit vector, by which rows are likened to a target and to one another."""

import hashlib
from collections.abc import Sequence
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import normalize

from posttrain.data import Example
from posttrain.model import Network, split_by_budget
from posttrain.quant import Scheme
from posttrain.selection.gradients import GradientFactors

_SIDE = 32
"""A gradient is projected to a square matrix with this many rows."""


def hidden_vectors(network: Network, scheme: Scheme, rows: Sequence[Sequence[Example]]) -> Tensor:
    """Returns each row's mean last hidden state, as [rows, width] (RDS+, Ivison et al., 2025).

    A token is weighted by its position, since later ones have read more of the row.
    """
    texts = [[(*each.prompt_ids, *each.token_ids) for each in row] for row in rows]
    distinct = [Example(text, [0]) for text in dict.fromkeys(text for row in texts for text in row)]
    sums = {}
    for span in split_by_budget(distinct, network.backend.sizes.prefill_tokens):
        prompts = [each.prompt_ids for each in distinct[span]]
        for text, states in zip(prompts, network.hidden_states(prompts, scheme), strict=True):
            sums[text] = torch.arange(1.0, len(states) + 1, device=states.device) @ states
    return normalize(
        torch.stack([reduce(torch.add, map(sums.__getitem__, row)) for row in texts]), dim=1
    ).cpu()


def gradient_vector(gradients: GradientFactors, row: Sequence[Example]) -> Tensor:
    """Returns a random projection of the row's gradients, which keeps their cosines.

    A gradient ΔᵀX becomes (ΔP)ᵀ(XQ), so it is never formed. Each is scaled to length 1, or a few layers would
    decide everything. They have their own P and Q, so their sum stands for all of them end to end.
    """
    _, factors, _ = gradients(row)
    total = torch.zeros(_SIDE * _SIDE)
    for each in factors:
        for kind, delta in each.deltas.items():
            left, right = (
                side @ _signs(2 * (256 * each.layer + ord(kind)) + number, side.shape[1], side.device)
                for number, side in enumerate((delta, each.input))
            )
            total += normalize((left.T @ right).flatten(), dim=0).cpu()
    return normalize(total, dim=0)


@cache
def _signs(seed: int, width: int, device: torch.device) -> Tensor:
    """Stored vectors are compared with new ones, so these come from a hash, which no release will change."""
    stream = hashlib.shake_128(seed.to_bytes(8)).digest(width * _SIDE)
    return (torch.frombuffer(bytearray(stream), dtype=torch.uint8) % 2 * 2.0 - 1).view(width, -1).to(device)
