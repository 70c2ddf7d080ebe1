"""The kernels as differentiable operations on [tokens, features] tensors.

`patch.py` puts these ops inside a `transformers` model, whose code passes none of our arguments down. So each
op reads its back end, scheme and caches from the `Pass` that is running, which `current()` returns.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from posttrain.kernels import Activation, Attention, Backend, Convolution, DeltaRule, Norm, Recurrence
from posttrain.model.activation_cache import ActivationAccess
from posttrain.model.kv_cache import KVCache
from posttrain.quant import Matrix, Scheme

# Angles are always computed in these blocks, so that none depends on how far the table has grown.
_ROTARY_BLOCK = 64

_running: ContextVar["Pass"] = ContextVar("pass")
current = _running.get


@dataclass(frozen=True)
class Pass:
    backend: Backend
    scheme: Scheme
    activations: ActivationAccess | None = None
    backward_activations: ActivationAccess | None = None
    """Where the backward pass finds this pass's results, when it runs each layer again."""
    slot_mapping: Tensor | None = None
    cache: KVCache | None = None
    longest_sequence: int = 1
    """An upper bound on the sequence lengths, kept on the host so that reading it never waits for the GPU."""
    runs: tuple[Tensor, ...] = ()
    """For layers that carry a state: the `Recurrence.runs` of the prompts, and then of the responses."""
    origins: Tensor | None = None
    """For a batch that is padded by repeating a row: the row that each one is, or is a copy of."""
    shifts: Tensor | None = None
    """For a model that places images on a grid: each token's three positions, less its place."""

    def kept_result(self, key: Hashable, compute: Callable[[], Tensor], exact: bool = False) -> Tensor:
        """Returns a costly result. `activations` decides if it is computed, stored too, or only read back."""
        return compute() if self.activations is None else self.activations.through(key, compute, exact)

    def cache_of(self, layer: Hashable, kv_dim: int, head_dim: int) -> tuple[Tensor, Tensor | None]:
        """Returns the layer's keys and values, and the block table, as `Backend.attend` takes them."""
        assert self.cache is not None
        kv_heads, dtype = kv_dim // head_dim, self.scheme.cache_dtype
        return self.cache.of(layer, kv_heads, head_dim, dtype, self.backend.device), self.cache.block_table

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


Gradients = tuple[Tensor | None, ...]


class _Op(torch.autograd.Function):
    """Joins a result that is already known to the graph. `backward` maps its gradient to the inputs'."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], backward: Callable[[Tensor], Gradients], *_: Any) -> Tensor:
        ctx.backward_function = backward
        return result.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        backward_function, ctx.backward_function = (
            ctx.backward_function,
            None,
        )  # frees the inputs that it holds
        return None, None, *backward_function(gradient)


def _op(compute: Callable[[], Tensor], backward: Callable[[Tensor], Gradients], *inputs: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return compute()
    with torch.no_grad():
        result = compute()
    joined: Tensor = _Op.apply([result], backward, *inputs)
    return joined


def replayed(function: Callable[..., Tensor], *inputs: Tensor, stand_in: Tensor | None = None) -> Tensor:
    """Returns `function(*inputs)`, or `stand_in` if given. It keeps only the inputs, and reruns it."""
    now = current()

    def backward(gradient: Tensor) -> Gradients:
        leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad(), replace(now, activations=now.backward_activations).running():
            output = function(*leaves)
        output.backward(gradient)
        return tuple(leaf.grad for leaf in leaves)

    if torch.is_grad_enabled() and not inputs[0].requires_grad:  # frozen embeddings, with adapters after them
        inputs = inputs[0].detach().requires_grad_(), *inputs[1:]
    return _op(lambda: function(*inputs) if stand_in is None else stand_in, backward, *inputs)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[indices]`. Only an embedding adds a repeated row's gradients in one order on every device."""
    return torch.nn.functional.embedding(indices, rows)


def linear(matrix: Matrix, input: Tensor, residual: Tensor | None = None) -> Tensor:
    now = current()

    def compute() -> Tensor:
        exact = matrix.role == "router"
        return now.kept_result(matrix, lambda: matrix.forward(input, now.scheme, None, residual), exact)

    def backward(gradient: Tensor) -> Gradients:
        return matrix.backward(gradient, input, now.scheme, None), None if residual is None else gradient

    return _op(compute, backward, input, residual)


def attend(
    layer: Hashable,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    shape: Attention,
    cached_as: Hashable = None,
) -> Tensor:
    """Layers that have the same keys and values can be `cached_as` one."""
    now = current()
    assert now.slot_mapping is not None
    inputs = queries, keys, values, now.slot_mapping, shape

    def attention() -> Tensor:
        return now.backend.attend(*inputs, *now.cache_of(cached_as or layer, keys.shape[1], shape.head_dim))

    def backward(gradient: Tensor) -> Gradients:
        return now.backend.attend_backward(*inputs, gradient, now.scheme.integer_backward)

    return _op(lambda: now.kept_result(layer, attention), backward, queries, keys, values)


def recur(
    layer: Hashable, rule: Convolution | DeltaRule, input: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Carries a state along each sequence. A response forks its prompt's, and gradients flow back to it."""
    now = current()
    assert now.cache is not None
    (prompts, responses), states = now.runs, now.cache.states_of(layer, rule.state_size, now.backend.device)
    calls = [Recurrence(rule, input, weights, runs, states) for runs in (prompts, responses) if len(runs)]

    def compute() -> Tensor:
        out = input.new_empty(len(input), rule.outputs)
        for call in calls:
            now.backend.recur(call, out)
        return out if now.origins is None else out.index_select(0, now.origins)

    def backward(gradient: Tensor) -> Gradients:
        for_states, for_input, for_weights = torch.zeros_like(states), input.new_empty(input.shape), []
        for call in reversed(calls):
            for_weights.append(now.backend.recur_backward(call, gradient, for_states, for_input))
            if call.runs is responses:  # Unlike `index_add`, a product sums in one order on every device.
                forks = (prompts[:, 3:] == responses[:, 2]).float()
                for_states[prompts[:, 3]] = forks @ for_states[responses[:, 3]]
        return for_input, None if weights is None else functools.reduce(operator.add, for_weights)

    return _op(compute, backward, input, weights)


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


@torch.no_grad()
def divergence(student: Tensor, teacher: Tensor, reverse: bool) -> tuple[float, Tensor]:
    """Returns the summed KL between two sets of logits, and its gradient at the student's.

    Models of one tokenizer may pad their vocabularies differently, so only the shared ids are compared.
    """
    width, shared = student.shape[1], min(student.shape[1], teacher.shape[1])
    ours, theirs = student[:, :shared].log_softmax(1), teacher[:, :shared].log_softmax(1)
    if reverse:
        terms = theirs.neg_().add_(ours).mul_(chances := ours.exp_())
        values = terms.sum(1, keepdim=True)
        gradient = terms.sub_(chances.mul_(values))
    else:
        values = (theirs - ours).mul_(theirs.exp_()).sum(1)
        gradient = ours.exp_().sub_(theirs)
    padded = gradient if shared == width else torch.nn.functional.pad(gradient, (0, width - shared))
    return float(values.double().sum()), padded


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
    """Applies each row's expert. Input and result have a row for each choice, in the routing's order."""
    now = current()

    def product() -> Tensor:
        return matrix.forward(input, now.scheme, routing.expert_ends, None)

    def compute() -> Tensor:
        if now.activations is None:
            return product()
        by_token = now.kept_result(
            matrix, lambda: product().index_select(0, routing.inverse).view(routing.tokens, -1)
        )
        return by_token.view(len(input), -1).index_select(0, routing.order)

    return _op(
        compute, lambda gradient: (matrix.backward(gradient, input, now.scheme, routing.expert_ends),), input
    )


def route(router: Matrix, count: int, normalized: bool, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns logits [tokens, experts], and weights and choices [tokens, count]. Ties go to the first."""
    logits = linear(router, hidden.reshape(-1, router.inputs))
    choices = logits.detach().argsort(dim=1, descending=True, stable=True)[:, :count]
    weights = softmax(logits.gather(1, choices)) if normalized else softmax(logits).gather(1, choices)
    return logits, weights, choices


def mix(
    gate_up: Matrix, activation: Activation, down: Matrix, hidden: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Sums each token's chosen experts by `weights`. Tokens are grouped so that each expert is read once."""
    tokens, count = choices.shape
    routing = Routing.of(choices, gate_up.experts)
    inner = expert_linear(gate_up, take(hidden, routing.order // count), routing)
    results = expert_linear(down, activate(activation, inner, gated=True), routing)
    weighted = results.index_select(0, routing.inverse).view(tokens, count, -1) * weights[:, :, None]
    return functools.reduce(operator.add, weighted.unbind(1))  # `sum` would pick its order by the shape


class RotaryTable:
    """Stands in for a rotary embedding. It computes each position's cos and sin only once."""

    def __init__(self, compute: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._compute = compute
        self._axes: Tensor | None = None
        self._tables: dict[Hashable, list[Tensor]] = defaultdict(list)
        """Each is at least twice as long as the last, which a CUDA graph may still read."""

    def __call__(
        self, hidden: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        tables, needed = self._tables[layer_type], current().longest_sequence
        if (known := tables[-1].shape[1] if tables else 0) < needed:
            kind = () if layer_type is None else (layer_type,)
            block = torch.arange(_ROTARY_BLOCK, device=hidden.device).expand(*position_ids.shape[:-1], -1)
            added = [
                torch.cat(self._compute(hidden, block + start, *kind))
                for start in range(known, max(needed, 2 * known), _ROTARY_BLOCK)
            ]
            tables.append(torch.cat([*tables[-1:], *added], dim=1))
        if position_ids.dim() == 2:
            cos, sin = tables[-1][:, position_ids]
            return cos, sin
        if self._axes is None:  # Each channel follows one of three axes. A step along each shows which.
            steps = torch.eye(3, dtype=torch.int64, device=hidden.device)[:, None]
            self._axes = self._compute(hidden, steps)[1][0].abs().argmax(0)
        by_axis = tables[-1][:, position_ids[:, 0]]
        cos, sin = by_axis.gather(1, self._axes.expand_as(by_axis[:, :1]))
        return cos, sin
