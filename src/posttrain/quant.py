"""Quantized matrices that learn, with straight-through gradients.

Training updates fp32 master weights, while the kernels multiply by packed low-bit copies of them. A `Scheme`
says how many bits the copies get. A `Matrix` keeps its copies in step with its masters, and adds the gradient
of a copy to its masters as if the rounding were not there.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from posttrain import thinning
from posttrain.kernels import FP8, GROUP, Backend, Packed, Rounding, memory

WORDS_AT_ONCE = 2048
"""A sampled backward pass copies this many of the head's rows at a time, as an unsure model keeps most."""


@dataclass(frozen=True)
class Scheme:
    """How many bits the weights and activations of a forward pass get. `--quant` names one of `SCHEMES`."""

    weight_bits: int
    activation_bits: int
    integer_backward: bool
    """Whether the backward pass runs on integer products and 16-bit cached activations, or all in fp32."""
    on_masters: bool = False
    """Whether torch multiplies by the masters, with no packed copy. Last bits then vary with the batch."""
    floating: bool = False
    """Whether the 8 bits are floats rather than integers. The head always uses integers."""
    thinned: bool = False
    """Whether the backward pass estimates gradients from a random share of the tokens and the vocabulary."""

    @property
    def body_bits(self) -> int:
        return FP8 if self.floating else self.weight_bits

    @property
    def head_bits(self) -> int:
        return max(self.weight_bits, 8)

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float32 if self.weight_bits == 32 else torch.float16


FULL_PRECISION = Scheme(32, 32, integer_backward=False)
UNPACKED = Scheme(32, 32, integer_backward=False, on_masters=True)
SCHEMES = {
    "w8a16": Scheme(8, 16, integer_backward=True),
    "w4a16": Scheme(4, 16, integer_backward=True),
    "w8a8": Scheme(8, 8, integer_backward=True),
    "w4a8": Scheme(4, 8, integer_backward=True),
    "fp8": Scheme(8, 8, integer_backward=True, floating=True),
    "none": FULL_PRECISION,
}
CPU_SCHEMES = {name: scheme for name, scheme in SCHEMES.items() if not scheme.floating}


def fastest_scheme(quant: str) -> Scheme:
    """Returns the scheme for work such as fine-tuning, which need not match a sampler bit for bit."""
    return UNPACKED if quant == "none" else SCHEMES[quant]


AddProduct = Callable[[Tensor, Tensor, Tensor], None]
"""Given (left, right, total), does `total += left.T @ right`."""


Role = Literal["body", "head", "router"]


class Shard(Protocol):
    """A matrix's place among the processes that have divided a model between them."""

    has_masters: bool

    def share(self, packed: Packed) -> None:
        """Make every process's copy the owner's."""

    def gradient_is_ready(self) -> None: ...


def gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = memory.zeros(*parameter.shape, device=parameter.device)
    return parameter.grad


@dataclass(frozen=True)
class LowRank:
    """LoRA's `scale * b @ a`, with a as [experts, rank, inputs] and b as [experts, outputs, rank]."""

    a: Tensor
    b: Tensor
    scale: float
    is_merged: bool = True
    """Whether it is added to its base before they are quantized, or to the quantized base's output."""


@dataclass(eq=False)
class Weight:
    """A parameter of the model, seen as [experts, outputs, inputs], with its adapter if it has one."""

    parameter: Tensor
    bias: Tensor | None = None
    transposed: bool = False
    rounding: Rounding | None = None
    """How it is rounded at 4 bits, if it has been calibrated."""
    adapter: LowRank | None = None
    observer: Callable[[int, Tensor, Tensor], None] | None = None
    """If set, it is called with each gradient's factors: (expert, the output's gradient, the input)."""

    @property
    def shape(self) -> torch.Size:
        return self._by_expert(self.parameter).shape

    @property
    def version(self) -> int:
        """Grows when a value is changed in place, as by an optimiser step. `Matrix.refresh` watches it."""
        own = self.parameter._version + (0 if self.bias is None else self.bias._version)
        return own + (self.adapter.a._version + self.adapter.b._version if self.adapter else 0)

    def values(self, expert: int) -> Tensor:
        """Returns [outputs, inputs] in fp32. An adapter is merged afresh, so the base never drifts."""
        base = self._by_expert(self.parameter.detach())[expert].float()
        if self.adapter is None or not self.adapter.is_merged:
            return base
        a, b = self.adapter.a.detach()[expert], self.adapter.b.detach()[expert]
        return torch.addmm(base, b, a, alpha=self.adapter.scale)

    def rounding_of(self, expert: int, bits: int) -> Rounding | None:
        if self.rounding is None or bits != 4:
            return None
        self.rounding = Rounding(*(part.to(self.parameter.device) for part in self.rounding))
        return Rounding(*(part[expert] for part in self.rounding))

    def add_gradient(self, expert: int, gradient: Tensor, input: Tensor, add_product: AddProduct) -> None:
        if self.observer:
            self.observer(expert, gradient, input)
        if self.adapter:
            a, b, scale = self.adapter.a, self.adapter.b, self.adapter.scale
            gradient_of(a)[expert].addmm_((gradient @ b[expert]).T, input, alpha=scale)
            gradient_of(b)[expert].addmm_(gradient.T, input @ a[expert].T, alpha=scale)
        if self.parameter.requires_grad:
            total = gradient_of(self.parameter).view(-1, *self.parameter.shape[-2:])[expert]
            if self.transposed:
                add_product(input, gradient, total)
            else:
                add_product(gradient, input, total)
        if self.bias is not None and self.bias.requires_grad:
            gradient_of(self.bias).add_(gradient.sum(0))

    def _by_expert(self, tensor: Tensor) -> Tensor:
        oriented = tensor.mT if self.transposed else tensor
        return oriented if oriented.dim() == 3 else oriented[None]


class Matrix:
    """Several weights that read one input, such as q, k and v, run as one product."""

    def __init__(self, backend: Backend, weights: Sequence[Weight], role: Role = "body") -> None:
        self.backend, self.weights, self.role = backend, weights, role
        self.experts, _, self.inputs = weights[0].shape
        self.widths = [weight.shape[1] for weight in weights]
        self._packed: dict[int, Packed] = {}
        self._versions: dict[int, int] = {}
        self.bias: Tensor | None = None
        if weights[0].bias is not None:
            self.bias = torch.empty(sum(self.widths), dtype=torch.float32, device=backend.device)
        self.shard: Shard | None = None
        """If this is set, every process must repack at the same time."""
        self.observer: Callable[[int, Tensor], None] | None = None
        """If set, a pass on the masters calls it with each expert and its input."""
        self.side_branch: SideBranch | None = None
        self._is_packed_only = False

    @property
    def has_masters(self) -> bool:
        return not self._is_packed_only and (self.shard is None or self.shard.has_masters)

    def bits(self, scheme: Scheme) -> int:
        return {"body": scheme.body_bits, "head": scheme.head_bits, "router": 32}[self.role]

    def packed(self, scheme: Scheme) -> Packed:
        return self._packed[self.bits(scheme)]

    def refresh(self, scheme: Scheme) -> None:
        """Quantize again if a master has changed. The packed copy and the bias keep their addresses."""
        if not scheme.on_masters and self._versions.get(self.bits(scheme)) != self._version():
            self.repack(scheme)

    def repack(self, scheme: Scheme, perturb: Callable[[Tensor], Tensor] | None = None) -> None:
        """Quantizes the masters. `perturb` alters the copy until the next repack, but never the masters."""
        bits = self.bits(scheme)
        if bits not in self._packed:
            self._packed[bits] = self.backend.allocate(self.experts, sum(self.widths), self.inputs, bits)
        for expert in range(self.experts if self.has_masters else 0):
            parts = [weight.values(expert) for weight in self.weights]
            roundings = [each for weight in self.weights if (each := weight.rounding_of(expert, bits))]
            self.backend.pack(
                [*map(perturb, parts)] if perturb else parts, self._packed[bits], expert, roundings
            )
        if self.side_branch:
            self.side_branch.repack(perturb)
        if self.shard:
            self.shard.share(self._packed[bits])
        if self.bias is not None:
            torch.cat([each.bias.detach() for each in self.weights if each.bias is not None], out=self.bias)
        self._versions[bits] = self._version()

    def keep_only_packed(self, scheme: Scheme, spared: Tensor) -> None:
        """Packs frozen masters once, and frees them all but `spared`, which is an embedding that is tied."""
        adapters = [each.adapter for each in self.weights if each.adapter and not each.adapter.is_merged]
        self.side_branch = SideBranch(self.backend, adapters) if adapters else None
        for weight in self.weights:
            weight.parameter.data = weight.parameter.data.to(self.backend.device)
        self.repack(scheme)
        self._is_packed_only = True
        for weight in (each for each in self.weights if each.parameter is not spared):
            for tensor in (weight.parameter, *(weight.rounding or ())):
                memory.page_out(tensor)
            weight.parameter.data, weight.rounding = placeholder_for(weight.parameter, self.backend), None

    def forward(
        self, input: Tensor, scheme: Scheme, expert_ends: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """Maps [tokens, inputs] to [tokens, sum(widths)]. `expert_ends` is as in `Backend.linear`."""
        if not scheme.on_masters:
            packed, bits = self.packed(scheme), scheme.activation_bits
            if self.side_branch:
                residual = self.side_branch.forward(input, expert_ends, residual)
            return self.backend.linear(input, packed, bits, expert_ends, self.bias, residual)
        output = input.new_empty(len(input), sum(self.widths))
        for expert, rows in _rows_by_expert(len(input), expert_ends):
            if self.observer:
                self.observer(expert, input[rows])
            for weight, part in zip(self.weights, output[rows].split(self.widths, dim=1), strict=True):
                torch.mm(input[rows], weight.values(expert).T, out=part)
                if weight.bias is not None:
                    part += weight.bias
        return output if residual is None else output.add_(residual)

    def backward(self, gradient: Tensor, input: Tensor, scheme: Scheme, expert_ends: Tensor | None) -> Tensor:
        """Adds to the masters' gradients, and returns the input's, which goes through the packed weights."""
        if scheme.thinned and self.role == "head" and self.has_masters and not self.shard:
            return self._backward_by_few_outputs(gradient, input, scheme)
        add_product = self.backend.add_weight_gradient if scheme.integer_backward else _add_float_product
        if scheme.thinned:
            add_product = functools.partial(thinning.add_product, add_product)
        results = []
        for expert, rows in _rows_by_expert(len(input), expert_ends):
            for weight, part in zip(self.weights, gradient[rows].split(self.widths, dim=1), strict=True):
                weight.add_gradient(expert, part, input[rows], add_product)
            results.append(self._input_gradient(gradient[rows], scheme, expert))
            if self.side_branch:
                self.side_branch.add_input_gradient(gradient[rows], expert, results[-1])
        if self.shard:
            self.shard.gradient_is_ready()
        return results[0] if len(results) == 1 else torch.cat(results)

    def _backward_by_few_outputs(self, gradient: Tensor, input: Tensor, scheme: Scheme) -> Tensor:
        """Is `backward` for a head, through only the rows of the words that `thinning` keeps."""
        words, columns = thinning.columns_of(gradient)
        total = torch.zeros_like(input)
        for start in range(0, len(words), WORDS_AT_ONCE):
            some = slice(start, start + WORDS_AT_ONCE)
            total += self._backward_by_words(words[some], columns[:, some].contiguous(), input, scheme)
        return total

    def _backward_by_words(self, words: Tensor, columns: Tensor, input: Tensor, scheme: Scheme) -> Tensor:
        (weight,) = self.weights
        if weight.parameter.requires_grad:
            rows = input.new_zeros(len(words), self.inputs)
            self.backend.add_weight_gradient(columns, input, rows)
            gradient_of(weight.parameter).index_add_(0, words, rows)
        if weight.bias is not None and weight.bias.requires_grad:
            gradient_of(weight.bias).index_add_(0, words, columns.sum(0))
        packed = self.backend.allocate(1, len(words), self.inputs, self.bits(scheme))
        self.backend.pack([weight.parameter.detach()[words].float()], packed, 0)
        return self.backend.input_gradient(columns, packed, 0)

    def _input_gradient(self, gradient: Tensor, scheme: Scheme, expert: int) -> Tensor:
        if scheme.integer_backward:
            return self.backend.input_gradient(gradient, self.packed(scheme), expert)
        if not scheme.on_masters:
            return gradient @ self.backend.unpack(self.packed(scheme), expert)
        parts = gradient.split(self.widths, dim=1)
        total = parts[0] @ self.weights[0].values(expert)
        for weight, part in zip(self.weights[1:], parts[1:], strict=True):
            total.addmm_(part, weight.values(expert))
        return total

    def _version(self) -> int:
        return sum(weight.version for weight in self.weights)


class SideBranch:
    """The adapters of a matrix whose base is held only packed. They add `scale * b @ (a @ x)` to its output.

    Both products run on our fp32 kernels, so they too give the same bits in any batch.
    """

    def __init__(self, backend: Backend, adapters: Sequence[LowRank]) -> None:
        self._backend, self._adapters = backend, adapters
        (experts, rank, inputs), self._widths = adapters[0].a.shape, [each.b.shape[1] for each in adapters]
        self._down = backend.allocate(experts, rank * len(adapters), inputs, 32)
        self._up = backend.allocate(experts, sum(self._widths), rank * len(adapters), 32)

    @torch.no_grad()
    def repack(self, perturb: Callable[[Tensor], Tensor] | None) -> None:
        alter = perturb or (lambda values: values)
        for expert in range(self._down.experts):
            up = torch.block_diag(*(alter(each.b[expert]) * each.scale for each in self._adapters))
            self._backend.pack([alter(each.a[expert]) for each in self._adapters], self._down, expert)
            self._backend.pack([up], self._up, expert)

    def forward(self, input: Tensor, expert_ends: Tensor | None, residual: Tensor | None) -> Tensor:
        narrow = self._backend.linear(input, self._down, 32, expert_ends)
        return self._backend.linear(narrow, self._up, 32, expert_ends, None, residual)

    def add_input_gradient(self, gradient: Tensor, expert: int, total: Tensor) -> None:
        for each, part in zip(self._adapters, gradient.split(self._widths, dim=1), strict=True):
            total.addmm_(part @ each.b[expert], each.a[expert], alpha=each.scale)


def placeholder_for(parameter: Tensor, backend: Backend) -> Tensor:
    """Has the parameter's shape and no memory. It is NaN, so that a use of it cannot go unnoticed."""
    return torch.tensor(torch.nan, device=backend.device).expand(parameter.shape)


def _add_float_product(left: Tensor, right: Tensor, total: Tensor) -> None:
    total.addmm_(left.T, right)


def _rows_by_expert(rows: int, expert_ends: Tensor | None) -> list[tuple[int, slice]]:
    spans = itertools.pairwise([0, rows] if expert_ends is None else [0, *expert_ends.tolist()])
    return [(expert, slice(start, end)) for expert, (start, end) in enumerate(spans) if start < end]


def spread_masters(matrices: Sequence[Matrix], scheme: Scheme) -> None:
    """Jitters each trained weight within the precision it was saved at, keeping its quantized value.

    Weights that were saved in 16 bits lie on a lattice, where some are exactly on a rounding boundary and the
    rest are well away from one. The first update, however small, then moves the quantized model as far as a
    learning rate of 8e-5 would (SmolLM2-135M, 4 bits), and later ones hardly at all. Once spread, weights
    cross boundaries in proportion to the step. Calibrated weights have been spread by their offsets.
    """
    generator = torch.Generator(matrices[0].backend.device).manual_seed(0)
    for matrix in matrices:
        if matrix.role != "body" or matrix.bits(scheme) == 32:
            continue
        quantized = functools.partial(_quantized, matrix.backend, matrix.bits(scheme))
        for weight in (
            each
            for each in matrix.weights
            if each.parameter.requires_grad and not each.rounding_of(0, matrix.bits(scheme))
        ):
            for expert in range(matrix.experts):
                # Drawn even for masters that another process holds, so that any group spreads them alike.
                shape = weight.shape[1], -(-matrix.inputs // GROUP), GROUP
                noise = torch.rand(shape, generator=generator, device=generator.device)
                if not matrix.has_masters:
                    continue
                if (moved := _moved_within_cells(values := weight.values(expert), noise)) is None:
                    continue
                levels = quantized(values)
                crossed_to = quantized(moved)
                moved = torch.where(crossed_to == levels, moved, levels + crossed_to - moved)  # mirrored back
                values.copy_(torch.where(quantized(moved) == levels, moved, values))


def _moved_within_cells(values: Tensor, noise: Tensor) -> Tensor | None:
    """Returns None for values on no 16-bit lattice. Each group keeps its peak, which sets its scale."""
    saved_as = [
        kind for kind in (torch.bfloat16, torch.float16) if torch.equal(values.to(kind).float(), values)
    ]
    if not saved_as:
        return None
    groups = torch.nn.functional.pad(values, (0, -values.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    cells = groups.abs().log2().floor().exp2() * torch.finfo(saved_as[0]).eps
    steps = cells * (noise - 0.5)
    highest, lowest = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    peaks = torch.where(highest >= -lowest, highest, lowest)
    steps = torch.where(groups == -peaks, steps.abs() * peaks.sign(), steps)
    return torch.where(groups == peaks, groups, groups + steps).flatten(1)[:, : values.shape[1]]


def _quantized(backend: Backend, bits: int, values: Tensor) -> Tensor:
    packed = backend.allocate(1, len(values), values.shape[1], bits)
    backend.pack([values], packed, 0)
    return backend.unpack(packed, 0)
