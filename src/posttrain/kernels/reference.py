"""The kernels in plain torch and float64: slow, easy to read, and the oracle for the others."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from posttrain.kernels.contract import (
    BLOCK,
    FP8,
    GROUP,
    OFFSET_STEPS,
    Activation,
    AdamWStep,
    Attention,
    Convolution,
    DeltaRule,
    DenseLayer,
    Norm,
    Packed,
    Recurrence,
    Rounding,
    Sizes,
    round_up,
)
from posttrain.kernels.memory import CPU

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
}


class ReferenceBackend:
    name = "reference"
    device, sizes, has_fp8 = CPU, Sizes(), True

    def allocate(self, experts: int, outputs: int, inputs: int, bits: int) -> Packed:
        return Packed(experts, outputs, inputs, bits, torch.zeros(experts, outputs, inputs))

    def pack(
        self, parts: Sequence[Tensor], packed: Packed, expert: int, roundings: Sequence[Rounding] = ()
    ) -> None:
        pairs = itertools.zip_longest(parts, roundings)
        packed.storage[expert] = torch.cat(
            [quantize_weights(part.detach(), packed.bits, each) for part, each in pairs]
        )

    def unpack(self, packed: Packed, expert: int) -> Tensor:
        weights: Tensor = packed.storage[expert]
        return weights

    def buffers(self, packed: Packed) -> Sequence[Tensor]:
        return [packed.storage]

    def linear(
        self,
        input: Tensor,
        packed: Packed,
        activation_bits: int,
        expert_ends: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        bits = FP8 if packed.bits == FP8 else activation_bits
        rows = input.double() if packed.bits == 32 else quantize_activations(input, bits)
        spans = itertools.pairwise([0, len(input)] if expert_ends is None else [0, *expert_ends.tolist()])
        products = [rows[start:end] @ packed.storage[e].double().T for e, (start, end) in enumerate(spans)]
        return sum((extra for extra in (bias, residual) if extra is not None), torch.cat(products).float())

    def input_gradient(self, gradient: Tensor, packed: Packed, expert: int) -> Tensor:
        return gradient @ self.unpack(packed, expert)

    def add_weight_gradient(self, gradient: Tensor, input: Tensor, total: Tensor) -> None:
        total.addmm_(gradient.T, input)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_mapping: Tensor,
        shape: Attention,
        cache: Tensor,
        block_table: Tensor | None = None,
    ) -> Tensor:
        cache = cache[..., : shape.head_dim]
        physical = torch.arange(cache.shape[2])
        if block_table is not None:
            physical = physical.view(-1, BLOCK)[block_table].flatten()
        slots = physical[slot_mapping[:, 2] + slot_mapping[:, 3]]
        for side, rows in zip(cache.unbind(), (keys, values), strict=True):
            side[:, slots] = _by_head(rows, shape.head_dim).to(cache.dtype)
        return _attention(queries, cache[0][:, physical], cache[1][:, physical], slot_mapping, shape).float()

    def attend_backward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slot_mapping: Tensor,
        shape: Attention,
        gradient: Tensor,
        low_precision: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        slots = slot_mapping[:, 2] + slot_mapping[:, 3]
        row_of_slot = torch.zeros(round_up(int(slots.max()) + 1), dtype=torch.int64)
        row_of_slot[slots] = torch.arange(len(slots))

        def attend(queries: Tensor, *sides: Tensor) -> Tensor:
            keys, values = (_by_head(side[row_of_slot], shape.head_dim) for side in sides)
            return _attention(queries, keys, values, slot_mapping, shape)

        for_queries, for_keys, for_values = _gradients(attend, (queries, keys, values), gradient)
        return for_queries, for_keys, for_values

    def recur(self, call: Recurrence, out: Tensor) -> None:
        for rows, target, inputs in _runs(call):
            out[rows], call.states[target] = _scan(call.rule, *(each.detach().double() for each in inputs))

    def recur_backward(
        self, call: Recurrence, gradient: Tensor, for_states: Tensor, for_input: Tensor
    ) -> Tensor | None:
        def joined(*inputs: Tensor) -> Tensor:
            return torch.cat([each.flatten() for each in _scan(call.rule, *inputs)])

        total = None if call.weights is None else torch.zeros_like(call.weights)
        for rows, target, inputs in _runs(call):
            given = torch.cat([gradient[rows].flatten(), for_states[target]])
            for_input[rows], for_states[target], *for_weights = _gradients(joined, inputs, given)
            total = None if total is None else total + for_weights[0]
        return total

    def rotate(self, input: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
        heads = input.unflatten(1, (-1, cos.shape[1]))
        first, second = heads.chunk(2, dim=2)
        turned = torch.cat((second, -first) if backward else (-second, first), dim=2)
        return (heads * cos[:, None] + turned * sin[:, None]).flatten(1)

    def normalize(self, input: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        scaled = _normalize(input.double(), weight.double(), norm).float()
        return scaled if bias is None else scaled + bias

    def normalize_backward(
        self, input: Tensor, weight: Tensor, norm: Norm, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        for_input, for_weight = _gradients(lambda x, w: _normalize(x, w, norm), (input, weight), gradient)
        return for_input, for_weight

    def activate(self, kind: Activation, input: Tensor, gated: bool) -> Tensor:
        return _activate(kind, input.double(), gated).float()

    def activate_backward(self, kind: Activation, input: Tensor, gated: bool, gradient: Tensor) -> Tensor:
        return _gradients(lambda x: _activate(kind, x, gated), (input,), gradient)[0]

    def fuse(self, layer: DenseLayer) -> None:
        return None

    def softmax(self, logits: Tensor) -> Tensor:
        return logits.double().softmax(1).float()

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probabilities = _log_softmax(logits, temperatures).exp()
        running = probabilities.cumsum(1)
        drawn = (running <= uniforms[:, None] * running[:, -1:]).sum(1)
        tokens = torch.where(uniforms < 0, logits.argmax(1), drawn)
        entropies = torch.special.entr(probabilities).sum(1).float()
        return tokens, self.score(logits, temperatures, tokens), entropies

    def score(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        return _score(logits, temperatures, tokens).float()

    def score_backward(
        self, logits: Tensor, temperatures: Tensor, tokens: Tensor, gradient: Tensor
    ) -> Tensor:
        return _gradients(lambda x: _score(x, temperatures, tokens), (logits,), gradient)[0]

    def kept_words(self, width: int) -> int:
        return width

    def keep(self, values: Tensor, rows: Tensor, kept: Tensor) -> None:
        kept.view(torch.float32)[rows] = values

    def recall(self, kept: Tensor, rows: Tensor, width: int) -> Tensor:
        return kept.view(torch.float32)[rows]

    def sum_of_squares(self, values: Tensor) -> float:
        return float(values.double().square().sum())

    @torch.no_grad()
    def adamw(self, weights: Tensor, gradient: Tensor, moments: Tensor, step: AdamWStep) -> None:
        small = moments.numel() == weights.numel()
        stored = moments.view(torch.bfloat16).view(-1, 2).T if small else moments.view(2, -1)
        scaled = gradient.flatten() * step.gradient_scale
        mean = stored[0].float().lerp(scaled, 1 - step.beta1)
        variance = stored[1].float().lerp(scaled.square(), 1 - step.beta2)
        size = (variance / (1 - step.beta2**step.number)).sqrt() + step.epsilon
        weights.mul_(1 - step.lr * step.weight_decay)
        weights.view(-1).addcdiv_(mean, size, value=-step.lr / (1 - step.beta1**step.number))
        gradient.zero_()
        updated = torch.stack((mean, variance))
        if small:
            generator = torch.Generator().manual_seed(step.seed)
            noise = torch.randint(1 << 16, updated.shape, generator=generator, dtype=torch.int32)
            updated = (updated.view(torch.int32) + noise & -(1 << 16)).view(torch.float32)
        stored.copy_(updated)


def _grouped(matrix: Tensor) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))


def _levels(groups: Tensor, scales: Tensor, lowest: int, highest: int, offsets: Tensor | float = 0) -> Tensor:
    factors = torch.where(scales.abs() < 1e-30, 0, 1 / scales)
    return (groups * factors + offsets).round().clamp(lowest, highest)


def _as_fp8(matrix: Tensor, scale_dtype: torch.dtype) -> Tensor:
    groups = _grouped(matrix)
    scales = (groups.abs().amax(2, keepdim=True) / 448).to(scale_dtype).float()
    levels = (groups * torch.where(scales < 1e-30, 0, 1 / scales)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (levels.double() * scales).flatten(1)[:, : matrix.shape[1]]


def weight_levels(matrix: Tensor, bits: int, rounding: Rounding | None = None) -> tuple[Tensor, Tensor]:
    """What every back end packs: int8 levels [outputs, groups, GROUP] and fp16 scales [outputs, groups, 1].

    They are those of Q8_0 or Q4_0. At 4 bits a group's largest weight becomes level -8, so a scale may be
    negative. A `rounding` brings its own scales.
    """
    groups = _grouped(matrix)
    if rounding:
        levels = _levels(groups, rounding.scales.float(), -8, 7, rounding.offsets / OFFSET_STEPS)
        return levels.to(torch.int8), rounding.scales
    peaks = groups.abs().amax(2, keepdim=True)
    if bits == 8:
        scales, limits = (peaks / 127).half(), (-127, 127)
    else:
        scales, limits = (peaks / torch.where(groups.amax(2, keepdim=True) == peaks, -8, 8)).half(), (-8, 7)
    return _levels(groups, scales.float(), *limits).to(torch.int8), scales


def quantize_weights(matrix: Tensor, bits: int, rounding: Rounding | None = None) -> Tensor:
    """Each level times its scale, which fp32 holds exactly."""
    if bits == 32:
        return matrix
    if bits == FP8:
        return _as_fp8(matrix, torch.float16).float()
    levels, scales = weight_levels(matrix, bits, rounding)
    return (levels * scales.float()).flatten(1)[:, : matrix.shape[1]]


def quantize_activations(rows: Tensor, bits: int) -> Tensor:
    if bits == FP8:
        return _as_fp8(rows, torch.float32)
    groups, limit = _grouped(rows), 2 ** (bits - 1) - 1
    scales = groups.abs().amax(2, keepdim=True) / limit
    return (_levels(groups, scales, -limit, limit).double() * scales).flatten(1)[:, : rows.shape[1]]


def _gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        leaves = [each.detach().double().requires_grad_() for each in inputs]
        return [each.float() for each in torch.autograd.grad(function(*leaves), leaves, gradient.double())]


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, slot_mapping: Tensor, shape: Attention
) -> Tensor:
    """Keys and values are [KV heads, slots, head_dim]."""
    rows = []
    for query, (prompt_slot, prompt_length, own_slot, index) in zip(
        queries, slot_mapping.tolist(), strict=True
    ):
        slots = [*range(prompt_slot, prompt_slot + prompt_length), *range(own_slot, own_slot + index + 1)]
        slots = slots[-shape.window :]
        scores = query.double().view(len(keys), -1, shape.head_dim) @ keys[:, slots].double().mT * shape.scale
        if shape.soft_cap:
            scores = torch.tanh(scores / shape.soft_cap) * shape.soft_cap
        rows.append((scores.softmax(-1) @ values[:, slots].double()).flatten())
    return torch.stack(rows)


def _runs(call: Recurrence) -> Iterator[tuple[slice, int, list[Tensor]]]:
    """Yields each run's rows, the place of its final state, and the arguments of its `_scan`."""
    for first, count, source, target in call.runs.tolist():
        start = call.states[source] if source >= 0 else torch.zeros(call.rule.state_size)
        weights, rows = [] if call.weights is None else [call.weights], slice(first, first + count)
        if count:
            yield rows, target, [call.input[rows], start, *weights]


def _scan(
    rule: Convolution | DeltaRule, rows: Tensor, state: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the results and the final state. States are rounded as a stored one is."""
    results = []
    for row in rows:
        if isinstance(rule, Convolution):
            window = torch.cat([state, row]).view(rule.taps, -1)
            result, state = (window * weights[0]).sum(0), window[1:].flatten()
        else:
            widths = [rule.heads * each for each in (rule.key_dim, rule.key_dim, rule.value_dim, 1, 1)]
            query, key, value, log_decay, strength = (
                each.view(rule.heads, 1, -1) for each in row.split(widths)
            )
            memory = state.view(rule.heads, rule.key_dim, -1) * log_decay.exp()
            memory = memory + key.mT @ (strength * (value - key @ memory))
            result, state = (query @ memory).flatten(), memory.flatten().float().double()
        results.append(result)
    return torch.stack(results), state


def _by_head(rows: Tensor, head_dim: int) -> Tensor:
    return rows.unflatten(1, (-1, head_dim)).transpose(0, 1)


def _normalize(input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    function = functional.layer_norm if norm.centred else functional.rms_norm
    return function(input, weight.shape, weight, eps=norm.epsilon)


def _activate(kind: Activation, input: Tensor, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[kind](input)
    gate, up = input.chunk(2, dim=1)
    return _ACTIVATIONS[kind](gate) * up


def _log_softmax(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits.double() / temperatures[:, None]).log_softmax(1)


def _score(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    return _log_softmax(logits, temperatures).gather(1, tokens[:, None])[:, 0]
