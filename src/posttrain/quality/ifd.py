"""Instruction-following difficulty (Li et al., 2024): how little an instruction helps."""

import itertools
import math

import torch

from posttrain.models import Network, Transcript
from posttrain.models.template import packed
from posttrain.quant import UNPACKED


def ifd(network: Network, transcript: Transcript, start_ids: list[int]) -> tuple[float, float | None]:
    """The loss, and the response's perplexity after its instruction over its perplexity alone.

    Alone, a response's first token is scored only if a start token comes before it. If that leaves none, the
    ratio is None.
    """
    first, *rest = [*start_ids, *itertools.compress(transcript.token_ids, transcript.trained)]
    loss = _loss(network, transcript)
    alone = Transcript([first], rest, b"\1" * len(rest))
    return loss, math.exp(loss - _loss(network, alone)) if rest else None


@torch.no_grad()
def _loss(network: Network, transcript: Transcript) -> float:
    [batch] = packed([transcript], len(transcript))
    return -float(network.logprobs(batch, UNPACKED).double().mean())
