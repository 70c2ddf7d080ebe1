"""Mixtures of experts. The router stays in fp32, and its choices and the final sum have a fixed order."""

import functools
import operator

from torch import Tensor

from posttrain.kernels import Activation
from posttrain.models import ops
from posttrain.quant import Matrix


def route(router: Matrix, count: int, normalized: bool, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, then each token's weights and experts. Of equal logits, the first expert wins."""
    logits = ops.linear(router, hidden.reshape(-1, router.inputs))
    choices = logits.detach().argsort(dim=1, descending=True, stable=True)[:, :count]
    weights = ops.softmax(logits.gather(1, choices)) if normalized else ops.softmax(logits).gather(1, choices)
    return logits, weights, choices


def mix(
    gate_up: Matrix, activation: Activation, down: Matrix, hidden: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Tokens are grouped by expert, so each expert's weights are read once."""
    tokens, count = choices.shape
    routing = ops.Routing.of(choices, gate_up.experts)
    inner = ops.expert_linear(gate_up, ops.take(hidden, routing.order // count), routing)
    results = ops.expert_linear(down, ops.activate(activation, inner, gated=True), routing)
    weighted = results.index_select(0, routing.inverse).view(tokens, count, -1) * weights[:, :, None]
    return functools.reduce(operator.add, weighted.unbind(1))  # `sum` would pick its order by the shape
