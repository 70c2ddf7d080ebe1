"""What a back end provides. Unless a name says otherwise, a tensor is float32 and holds one token a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

GROUP = 32
"""Values that share a scale, in weights and in activations, as in GGUF's Q8_0 and Q4_0."""

BLOCK = 16
"""The slots in a block of the KV cache. A sequence starts on a block, and cached heads are padded to this."""

FP8 = -8
"""Stands for a number of bits: weights and activations are 8-bit floats (E4M3), with a scale to a group."""

Activation = Literal["silu", "gelu_tanh", "tanh"]


def round_up(count: int, size: int = BLOCK) -> int:
    return -(-count // size) * size


@dataclass(frozen=True)
class Packed:
    """One matrix for each expert, in the layout of the back end that made it. At 32 bits it holds floats."""

    experts: int
    outputs: int
    inputs: int
    bits: int
    storage: Any


class Sizes(NamedTuple):
    """How much work at once runs a back end at full speed."""

    sequences: int = 128
    prefill_tokens: int = 1024
    micro_batch_tokens: int = 1024
    logits: int = 1 << 24


class Attention(NamedTuple):
    head_dim: int
    window: int
    """The most keys that a query sees, itself included; 0 for all."""
    scale: float
    soft_cap: float
    """0 for none."""


class Norm(NamedTuple):
    epsilon: float
    centred: bool
    """LayerNorm rather than RMSNorm."""


class DenseLayer(NamedTuple):
    """A Llama-like layer, as a back end needs it in order to run it in one call."""

    products: Sequence[tuple[Packed, Tensor | None]]
    """Weights and biases of q, k and v; of the output; of gate and up; and of down."""
    norms: Sequence[Tensor | None]
    """RMSNorm weights: before attention, before the MLP, and those of each query and key head if any."""
    epsilon: float
    activation: Activation
    activation_bits: int
    attention: Attention


FusedLayer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From hidden states, cos, sin, places, the cache and its block table, to the inner results and the output.

The inner results are side by side: q, k and v; attention; the states after it; gate and up.
"""


class AdamWStep(NamedTuple):
    gradient_scale: float
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    number: int
    """From 1."""
    seed: int


class Backend(Protocol):
    """Forward results must not depend on the other rows or the thread count. Backward ones need only repeat.

    `slot_mapping` is int32 [tokens, 4]: the first slot and the length of the prompt that a token's sequence
    continues, then the sequence's own first slot and the token's index in it.
    """

    name: str
    device: torch.device
    sizes: Sizes
    has_fp8: bool

    def allocate(self, experts: int, outputs: int, inputs: int, bits: int) -> Packed: ...

    def pack(self, parts: Sequence[Tensor], packed: Packed, expert: int) -> None:
        """Quantize `parts`, stacked along their outputs."""

    def unpack(self, packed: Packed, expert: int) -> Tensor: ...

    def buffers(self, packed: Packed) -> Sequence[Tensor]:
        """Contiguous views of all its memory, expert first, for sending it to another process."""

    def linear(
        self,
        input: Tensor,
        packed: Packed,
        activation_bits: int,
        expert_ends: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """With experts, the rows are sorted by expert and `expert_ends` says where each one's end."""

    def input_gradient(self, gradient: Tensor, packed: Packed, expert: int) -> Tensor:
        """`gradient @ weights`, on the fastest arithmetic: about 12 bits on a CPU, and bf16 on a GPU."""

    def add_weight_gradient(self, gradient: Tensor, input: Tensor, total: Tensor) -> None:
        """`total += gradient.T @ input`, likewise."""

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
        """Store the keys and values in `cache`, [2, key heads, slots, padded head width], then attend.

        With `block_table`, int32 [blocks], the slots in `slot_mapping` are virtual: their block `i` is the
        cache's block `block_table[i]`. The result does not depend on where the blocks are.
        """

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
        """Every key must be in the batch, and each prompt's rows just before those that continue it.

        If `low_precision`, it may use the arithmetic of `input_gradient`.
        """

    def rotate(self, input: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor: ...

    def normalize(self, input: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor: ...

    def normalize_backward(
        self, input: Tensor, weight: Tensor, norm: Norm, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the input and of the weight."""

    def activate(self, kind: Activation, input: Tensor, gated: bool) -> Tensor:
        """A gated row is two halves: the first is activated, and multiplied by the second."""

    def activate_backward(self, kind: Activation, input: Tensor, gated: bool, gradient: Tensor) -> Tensor: ...

    def fuse(self, layer: DenseLayer) -> FusedLayer | None:
        """The bits of the separate kernels, with less overhead. None if there is nothing to gain."""

    def softmax(self, logits: Tensor) -> Tensor: ...

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, log-probabilities and entropies. A negative uniform (float64) takes the likeliest token."""

    def score(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        """The log-probabilities that `draw` gives these tokens."""

    def score_backward(
        self, logits: Tensor, temperatures: Tensor, tokens: Tensor, gradient: Tensor
    ) -> Tensor: ...

    def kept_words(self, width: int) -> int:
        """The int32 words that `keep` needs for a row."""

    def keep(self, values: Tensor, rows: Tensor, kept: Tensor) -> None:
        """Store `values` at `rows` of `kept`, in about 16 bits. On a GPU, a row of -1 is skipped."""

    def recall(self, kept: Tensor, rows: Tensor, width: int) -> Tensor: ...

    def sum_of_squares(self, values: Tensor) -> float: ...

    def adamw(self, weights: Tensor, gradient: Tensor, moments: Tensor, step: AdamWStep) -> None:
        """Update `weights` and clear `gradient`.

        `moments` is the means and then the variances. If it is only the size of `weights`, each of its words
        holds a bf16 variance above a bf16 mean.
        """
