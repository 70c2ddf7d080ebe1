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

OFFSET_STEPS = 16
"""The steps of a `Rounding` offset in one level."""

Activation = Literal["silu", "gelu_tanh", "tanh", "sigmoid", "softplus"]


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


class Rounding(NamedTuple):
    """Replaces plain rounding at 4 bits. A weight's level is the nearest to `weight / scale + offset`.

    The weights themselves stay as they were, so they are still the full-precision model.
    """

    scales: Tensor
    """fp16 [..., outputs, groups, 1]."""
    offsets: Tensor
    """int8 [..., outputs, groups, GROUP], in `OFFSET_STEPS`."""


class Sizes(NamedTuple):
    """How much work a back end needs at once to run at full speed."""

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
    """Scores become `soft_cap * tanh(score / soft_cap)`, unless this is 0."""


class Norm(NamedTuple):
    epsilon: float
    centred: bool
    """LayerNorm rather than RMSNorm."""


class Convolution(NamedTuple):
    """Mixes each channel with its own latest values, by weights [taps, channels], the oldest first."""

    taps: int
    outputs: int

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.outputs


class DeltaRule(NamedTuple):
    """The gated delta rule (Yang et al., 2025). Each head's state S is a matrix [key_dim, value_dim].

    An input row holds all the heads' queries, then their keys, values, log-decays g and strengths b. For each
    token, S is multiplied by exp(g), and then gains k (b (v - k S)) as an outer product. The result is q S.
    """

    heads: int
    key_dim: int
    value_dim: int

    @property
    def outputs(self) -> int:
        return self.heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.key_dim * self.outputs


class Recurrence(NamedTuple):
    """The work of a layer that carries a state from token to token."""

    rule: Convolution | DeltaRule
    input: Tensor
    weights: Tensor | None
    runs: Tensor
    """int32 [runs, 4]: a run's first row, its number of rows, and the states that it starts from and ends in.

    It starts from zeros if that state is -1, and is skipped if it has no rows. No run starts from the state
    that another ends in, so all can go at once.
    """
    states: Tensor
    """[states, rule.state_size]."""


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


FusedLayer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], Sequence[Tensor]]
"""From hidden states, cos, sin, slot mapping, cache and block table, to the results that are worth keeping.

They are q, k and v; attention; the states after it; gate and up; and the output.
"""


class AdamWStep(NamedTuple):
    gradient_scale: float
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    number: int
    """The step's number, counted from 1."""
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

    def pack(
        self, parts: Sequence[Tensor], packed: Packed, expert: int, roundings: Sequence[Rounding] = ()
    ) -> None:
        """Quantize `parts`, stacked along their outputs. `roundings` has one for each, or none."""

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
        """Maps [tokens, inputs] to [tokens, outputs], and then adds `bias` and `residual`.

        With experts, the rows are sorted by expert, and `expert_ends` [experts] says where each one's rows
        end.
        """

    def input_gradient(self, gradient: Tensor, packed: Packed, expert: int) -> Tensor:
        """`gradient @ weights`, on the fastest arithmetic: about 12 bits on a CPU, and bf16 on a GPU."""

    def add_weight_gradient(self, gradient: Tensor, input: Tensor, total: Tensor) -> None:
        """Does `total += gradient.T @ input`, on the same arithmetic as `input_gradient`."""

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
        """Store the keys and values in `cache`, [2, KV heads, slots, padded head_dim], then attend.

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

    def recur(self, call: Recurrence, out: Tensor) -> None:
        """Writes the runs' rows of `out`, and their final states. It takes the tokens one at a time."""

    def recur_backward(
        self, call: Recurrence, gradient: Tensor, for_states: Tensor, for_input: Tensor
    ) -> Tensor | None:
        """Writes the runs' rows of `for_input`, and returns the gradient of any weights.

        At the place of each run's final state, `for_states` has that state's gradient, which is replaced by
        the gradient of the state that the run started from.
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

    def fuse(self, layer: DenseLayer, /) -> FusedLayer | None:
        """Returns one call for the whole layer, or None if that gains nothing.

        Sampler and learner both use it, so its last bits need not be those of the separate kernels.
        """

    def softmax(self, logits: Tensor) -> Tensor: ...

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Samples a token from each row of logits, and returns tokens, log-probabilities and entropies.

        `uniforms` is float64 [rows]. A negative one takes the likeliest token.
        """

    def score(self, logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
        """The log-probabilities that `draw` gives these tokens."""

    def score_backward(
        self, logits: Tensor, temperatures: Tensor, tokens: Tensor, gradient: Tensor
    ) -> Tensor: ...

    def kept_words(self, width: int) -> int:
        """Returns how many int32 words of the activation cache `keep` needs for `width` values."""

    def keep(self, values: Tensor, rows: Tensor, kept: Tensor) -> None:
        """Store `values` at `rows` of `kept`, in about 16 bits. On a GPU, a row of -1 is skipped."""

    def recall(self, kept: Tensor, rows: Tensor, width: int) -> Tensor: ...

    def sum_of_squares(self, values: Tensor) -> float: ...

    def adamw(self, weights: Tensor, gradient: Tensor, moments: Tensor, step: AdamWStep) -> None:
        """Update `weights` and clear `gradient`.

        `moments` is the means and then the variances. If it is only the size of `weights`, each of its words
        holds a bf16 variance above a bf16 mean.
        """
