"""Instruction-following difficulty (Li et al., 2024): how little an instruction helps."""

import itertools
import math
from collections.abc import Sequence

import torch

from posttrain.models import Network, Transcript
from posttrain.models.template import packed
from posttrain.quant import UNPACKED


def ifd(
    network: Network, transcripts: Sequence[Transcript], start_ids: list[int]
) -> tuple[float, float | None]:
    """The loss, and the response's perplexity after its instruction over its perplexity alone.

    Alone, a response's first token is scored only if a start token comes before it. If that leaves none, the
    ratio is None.
    """
    response = [token for each in transcripts for token in itertools.compress(each.token_ids, each.trained)]
    first, *rest = [*start_ids, *response]
    loss = _loss(network, transcripts)
    alone = Transcript([first], rest, b"\1" * len(rest))
    return loss, math.exp(loss - _loss(network, [alone])) if rest else None


@torch.no_grad()
def _loss(network: Network, transcripts: Sequence[Transcript]) -> float:
    [batch] = packed(transcripts, sum(map(len, transcripts)))
    return -float(network.logprobs(batch, UNPACKED).double().mean())
