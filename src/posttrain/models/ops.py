"""The kernels as differentiable operations on [tokens, width] tensors, within the running pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from posttrain.kernels import Activation, Attention, Norm
from posttrain.models.passes import current
from posttrain.quant import Matrix

Gradients = tuple[Tensor | None, ...]


class _Op(torch.autograd.Function):
    """Joins a result that is already known to the graph. `backward` maps its gradient to the inputs'."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], backward: Callable[[Tensor], Gradients], *_: Any) -> Tensor:
        ctx.pull_back = backward
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        pull_back, ctx.pull_back = ctx.pull_back, None  # frees the inputs that it holds
        return None, None, *pull_back(gradient)


def _op(compute: Callable[[], Tensor], backward: Callable[[Tensor], Gradients], *inputs: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return compute()
    with torch.no_grad():
        result = compute()
    joined: Tensor = _Op.apply([result], backward, *inputs)
    return joined


def replayed(function: Callable[[Tensor], Tensor], input: Tensor, stand_in: Tensor | None = None) -> Tensor:
    """`function(input)`, or `stand_in` for it. Only `input` is held, and the backward pass runs it again."""
    now = current()

    def backward(gradient: Tensor) -> Gradients:
        leaf = input.detach().requires_grad_()
        with torch.enable_grad(), replace(now, deck=now.backward_deck).running():
            output = function(leaf)
        output.backward(gradient)
        return (leaf.grad,)

    if torch.is_grad_enabled() and not input.requires_grad:  # frozen embeddings, with adapters after them
        input = input.detach().requires_grad_()
    return _op(lambda: function(input) if stand_in is None else stand_in, backward, input)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`. Only an embedding adds a repeated row's gradients in one order on every device."""
    return torch.nn.functional.embedding(indices, rows)


def linear(matrix: Matrix, input: Tensor, residual: Tensor | None = None) -> Tensor:
    now = current()

    def compute() -> Tensor:
        return now.costly(
            matrix, lambda: matrix.forward(input, now.scheme, None, residual), matrix.role == "router"
        )

    def backward(gradient: Tensor) -> Gradients:
        return matrix.backward(gradient, input, now.scheme, None), None if residual is None else gradient

    return _op(compute, backward, input, residual)


@dataclass(frozen=True)
class Routing:
    """Each token's choices of expert, sorted by expert."""

    tokens: int
    order: Tensor
    inverse: Tensor
    expert_ends: Tensor

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Routing":
        ranked, order = choices.flatten().sort(stable=True)
        ends = torch.searchsorted(ranked, torch.arange(experts, device=choices.device), right=True)
        return cls(len(choices), order, order.argsort(), ends)


def expert_linear(matrix: Matrix, input: Tensor, routing: Routing) -> Tensor:
    """Input and result have a row for each choice, in the routing's order."""
    now = current()

    def product() -> Tensor:
        return matrix.forward(input, now.scheme, routing.expert_ends, None)

    def compute() -> Tensor:
        if now.deck is None:
            return product()
        by_token = now.costly(
            matrix, lambda: product().index_select(0, routing.inverse).view(routing.tokens, -1)
        )
        return by_token.view(len(input), -1).index_select(0, routing.order)

    return _op(
        compute, lambda gradient: (matrix.backward(gradient, input, now.scheme, routing.expert_ends),), input
    )


def attend(layer: Hashable, queries: Tensor, keys: Tensor, values: Tensor, shape: Attention) -> Tensor:
    now = current()
    assert now.places is not None
    inputs = queries, keys, values, now.places, shape

    def attention() -> Tensor:
        return now.backend.attend(*inputs, *now.cache_of(layer, keys.shape[1], shape.head_width))

    def backward(gradient: Tensor) -> Gradients:
        return now.backend.attend_backward(*inputs, gradient, now.scheme.integer_backward)

    return _op(lambda: now.costly(layer, attention), backward, queries, keys, values)


def rotate(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    backend = current().backend
    return _op(
        lambda: backend.rotate(input, cos, sin),
        lambda gradient: (backend.rotate(gradient, cos, sin, backward=True),),
        input,
    )


def normalize(input: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    backend = current().backend

    def backward(gradient: Tensor) -> Gradients:
        for_bias = None if bias is None else gradient.sum(0)
        return *backend.normalize_backward(input, weight, norm, gradient), for_bias

    return _op(lambda: backend.normalize(input, weight, bias, norm), backward, input, weight, bias)


def activate(kind: Activation, input: Tensor, gated: bool = False) -> Tensor:
    backend = current().backend
    return _op(
        lambda: backend.activate(kind, input, gated),
        lambda gradient: (backend.activate_backward(kind, input, gated, gradient),),
        input,
    )


def softmax(logits: Tensor) -> Tensor:
    backend = current().backend

    def backward(gradient: Tensor) -> Gradients:
        weights = backend.softmax(logits)
        return (weights * (gradient - (weights * gradient).sum(1, keepdim=True)),)

    return _op(lambda: backend.softmax(logits), backward, logits)


def score(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    backend = current().backend
    return _op(
        lambda: backend.score(logits, temperatures, tokens),
        lambda gradient: (backend.score_backward(logits, temperatures, tokens, gradient),),
        logits,
    )
