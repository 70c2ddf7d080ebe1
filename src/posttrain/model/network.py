"""The one model that both samples and learns."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from posttrain import kernels
from posttrain.data import Example
from posttrain.kernels import memory
from posttrain.model import ops, patch, recurrent, support
from posttrain.model.activation_cache import ActivationCache, ColumnLayout, LayoutProbe, Recording, Replaying
from posttrain.model.batch import PackedBatch, longest_sequence_of, split_by_budget
from posttrain.model.kv_cache import Graphs, KVCache
from posttrain.model.lora import Adapters, Lora
from posttrain.model.ops import Pass
from posttrain.model.patch import swap_ops
from posttrain.model.size import logit_rows
from posttrain.model.vision import ImageStore, Vision
from posttrain.quant import UNPACKED, Matrix, Scheme, gradient_of

_LEAST_GRAPH_LENGTH = 2048  # a graph serves the positions that the rotary table held when it was captured


class Network:
    def __init__(
        self,
        model: Any,
        lora: Lora | None = None,
        *,
        frozen: bool = False,
        image_store: ImageStore | None = None,
        as_saved: bool = False,
        narrow_embedding: bool = False,
    ) -> None:
        """Takes over `model`, which from here on runs only through this class.

        With `as_saved`, its matrices are left for the caller to convert and place. With `narrow_embedding`,
        a frozen embedding keeps its type if it can, and only the rows that are looked up are widened.
        """
        self.backend = kernels.backend()
        self.model = model.eval()  # no dropout
        self._decoder, output = patch.decoder_of(model), model.get_output_embeddings()
        prefix, head = patch.name_of(model, self._decoder), patch.name_of(model, output)
        self.vision = Vision(model, image_store) if image_store else None
        self.weights = {
            f"{module_name}.{name}": weight
            for module_name, module in (*self._decoder.named_modules(prefix=prefix), (head, output))
            for name, weight in patch.weights_of(module).items()
        }
        self.carries_state = any(map(recurrent.rules_of, self._decoder.modules()))
        if frozen:
            model.requires_grad_(False)
        elif not self.vision:  # Text never reaches a tower, which is saved as it came.
            for parameter in {*model.parameters()} - {*self._decoder.parameters(), *output.parameters()}:
                parameter.requires_grad_(False)
        self._place(as_saved, frozen or lora is not None, narrow_embedding)
        self.adapters = None if lora is None else Adapters(model, self.weights, head, lora)
        self.head = Matrix(self.backend, [self.weights[f"{head}.weight"]], role="head")
        self.matrices = [*swap_ops(self._decoder, self.weights, self.backend, prefix), self.head]
        self._layout: dict[Hashable, ColumnLayout] = {}

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def parameters(self) -> dict[str, Tensor]:
        """The tensors that training changes."""
        if self.adapters:
            return self.adapters.parameters
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def hidden_matrices(self) -> set[str]:
        """The names of the trained matrices that lie between the embedding and the head."""
        if self.adapters:
            return set(self.adapters.parameters)
        inner = {id(weight.parameter) for m in self.matrices if m.role == "body" for weight in m.weights}
        return {name for name, parameter in self.parameters().items() if id(parameter) in inner}

    def unquantized(self) -> list[str]:
        """The decoder's matrices that no scheme quantizes, but for tables that are only looked up."""
        covered = {id(weight.parameter) for m in self.matrices if m.role != "router" for weight in m.weights}
        covered |= {id(each.weight) for each in self.model.modules() if isinstance(each, torch.nn.Embedding)}
        named = self._decoder.named_parameters(patch.name_of(self.model, self._decoder))
        return [name for name, each in named if each.dim() > 1 and id(each) not in covered]

    def keep_only_packed(self, scheme: Scheme) -> None:
        """Packs a frozen model's matrices one at a time, and frees each as it goes. The head is largest."""
        for matrix in reversed(self.matrices):
            matrix.keep_only_packed(scheme, spared=self.model.get_input_embeddings().weight)

    @torch.no_grad()
    def layer_by_layer(self, batches: Sequence[PackedBatch]) -> Iterator[None]:
        """Runs every batch through a layer, on the masters, and yields before it goes on to the next."""
        layers = patch.layers_of(self._decoder)
        forwards, runs = [layer.forward for layer in layers], []

        def note(calls: list[Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append((None if calls else hidden, args, kwargs))
            return hidden

        for batch in (each.to(self.backend.device) for each in batches):
            runs.append((now := self._pass_over(batch, UNPACKED), calls := list[Any]()))
            for layer in layers:
                layer.forward = partial(note, calls)
            self._hidden(batch.tokens, now)
        for layer, forward in zip(layers, forwards, strict=True):
            layer.forward = forward
        states, cache = (
            [calls[0][0] for _, calls in runs],
            KVCache(max(b.slots for b in batches), max(b.states for b in batches), lasting=False),
        )
        for number, forward in enumerate(forwards):
            for at, (now, calls) in enumerate(runs):
                with replace(now, cache=cache).running():
                    states[at] = forward(states[at], *calls[number][1], **calls[number][2])
            yield

    def probe_layout(self, scheme: Scheme) -> LayoutProbe:
        """Run one token, and note each costly operation. Activation caches need this."""
        activations, batch = LayoutProbe(), PackedBatch([Example([0], [0])]).to(self.backend.device)
        with torch.no_grad():
            self._hidden(batch.tokens, replace(self._pass_over(batch, scheme), activations=activations))
        self._layout = activations.layout
        return activations

    def activation_cache(self, rows: int, scheme: Scheme) -> ActivationCache:
        return ActivationCache(self.backend, self._layout, rows, exact=not scheme.integer_backward)

    @torch.no_grad()
    def next_logits(
        self,
        tokens: Tensor,
        slot_mapping: Tensor,
        logit_indices: Tensor,
        scheme: Scheme,
        cache: KVCache,
        activation_cache: ActivationCache | None = None,
        activation_rows: Tensor | None = None,
        runs: tuple[Tensor, ...] = (),
        shifts: Tensor | None = None,
    ) -> Tensor:
        """Adds `tokens` to the cache, and returns the logits that follow those at `logit_indices`.

        `tokens` and `activation_rows` are [tokens], `slot_mapping` is [tokens, 4], and the result is
        [logit indices, vocabulary]. `logit_indices` must ascend. `runs` and `shifts` are as in `Pass`.
        """
        device, longest_sequence = self.backend.device, longest_sequence_of(slot_mapping)
        only_decodes = len(logit_indices) == len(tokens) and bool(slot_mapping[:, 1].all())
        if as_graph := device.type != "cpu" and not scheme.on_masters and only_decodes:
            longest_sequence = max(_LEAST_GRAPH_LENGTH, 1 << (longest_sequence - 1).bit_length())

        inputs = {"tokens": tokens, "slots": slot_mapping, "rows": activation_rows, "shifts": shifts}
        inputs |= dict(zip(("prompts", "responses"), runs, strict=False))

        def run(given: Mapping[str, Tensor]) -> Tensor:
            now = Pass(self.backend, scheme, None, None, given["slots"], cache, longest_sequence)
            now = replace(now, shifts=given.get("shifts"))
            if activation_cache and "rows" in given:
                now = replace(now, activations=Recording(activation_cache, given["rows"]))
            if runs and as_graph:
                now = _with_padded_runs(now, given["responses"])
            elif runs:
                now = replace(now, runs=(given["prompts"], given["responses"]))
            return self._hidden(given["tokens"], now, as_graph)

        if as_graph:  # The head stays outside, or every graph would hold logits of its own.
            cache.graphs = cache.graphs or Graphs(device)
            given = {name: each for name, each in inputs.items() if each is not None and name != "prompts"}
            # Runs of no rows advance no state.
            idle = {"responses": runs[1] * runs[1].new_tensor([1, 0, 1, 1])} if runs else {}
            hidden = cache.graphs.run((scheme, activation_cache, longest_sequence), run, given, given | idle)
        else:
            hidden = run({name: each.to(device) for name, each in inputs.items() if each is not None})
            hidden = hidden.index_select(0, logit_indices.to(device))
        with Pass(self.backend, scheme).running():
            return self._logits(hidden)

    def logprobs(
        self,
        batch: PackedBatch,
        scheme: Scheme,
        activation_cache: ActivationCache | None = None,
        sampled: Tensor | None = None,
    ) -> Tensor:
        """Returns [trained tokens], on the CPU. Their gradient goes straight to the parameters' `.grad`.

        A batch that has `activation_rows` is replayed from `activation_cache`, with no forward pass, and its
        values are the `sampled` ones. Any other is computed, and written to `activation_cache` for its own
        backward pass. With no cache, that pass computes each layer again.
        """
        batch, chunks = batch.to(self.backend.device), []
        with Pass(self.backend, scheme).running():
            # Logits are too large to keep, so each chunk's are computed again on the way back.
            for span, states in self._chunks(self._states(batch, scheme, activation_cache)):
                known = None if sampled is None else sampled[span].to(states.device, copy=True)
                chunks.append(ops.replayed(partial(self._score, batch, span), states, stand_in=known))
        return torch.cat(chunks).cpu() if chunks else torch.empty(0)

    @torch.enable_grad()
    def backward(
        self,
        batch: PackedBatch,
        scheme: Scheme,
        weights: float | Tensor,
        activation_cache: ActivationCache | None,
    ) -> Tensor:
        """Adds the gradient of a weighted sum of the log-probabilities, and returns them.

        The `weights`, one for all or [trained tokens], are known in advance, so logits are computed once.
        """
        batch, chunks = batch.to(self.backend.device), []
        each = (
            torch.as_tensor(weights, dtype=torch.float32).to(batch.targets.device).expand(len(batch.targets))
        )

        def gradient_of_logits(span: slice, logits: Tensor) -> Tensor:
            values = self._score_logits(batch, span, logits.requires_grad_())
            chunks.append(values.detach())
            return torch.autograd.grad(values, logits, each[span].contiguous())[0]

        self.backward_from_logits(batch, scheme, gradient_of_logits, activation_cache)
        return torch.cat(chunks).cpu()

    @torch.enable_grad()
    def backward_from_logits(
        self,
        batch: PackedBatch,
        scheme: Scheme,
        gradient_of_logits: Callable[[slice, Tensor], Tensor],
        activation_cache: ActivationCache | None,
    ) -> None:
        """The function is given each span of the trained tokens, with their logits [tokens, vocabulary]."""
        hidden, gradients = (
            self._states(batch.to(self.backend.device), scheme, activation_cache),
            list[Tensor](),
        )
        with Pass(self.backend, scheme).running():
            for span, states in self._chunks(hidden.detach()):
                logits = self._logits(states.requires_grad_())
                gradients += torch.autograd.grad(logits, states, gradient_of_logits(span, logits.detach()))
        hidden.backward(torch.cat(gradients))

    def logits_of(self, batch: PackedBatch, scheme: Scheme) -> Callable[[slice], Tensor]:
        """Runs the batch, and returns a function from a span of its trained tokens to their logits."""
        with torch.no_grad():
            hidden = self._states(batch.to(self.backend.device), scheme, None)

        def logits(span: slice) -> Tensor:
            with torch.no_grad(), Pass(self.backend, scheme).running():
                return self._logits(hidden[span])

        return logits

    @torch.no_grad()
    def hidden_states(self, texts: Sequence[Sequence[int]], scheme: Scheme) -> tuple[Tensor, ...]:
        """Returns what the head would read at every token of each text. No two may be the same."""
        batch = PackedBatch([Example(text, [0]) for text in texts]).to(self.backend.device)
        return self._hidden(batch.tokens, self._pass_over(batch, scheme)).split([*map(len, texts)])

    def score(self, examples: Sequence[Example], scheme: Scheme, budget: int) -> list[Tensor]:
        """Returns the log-probabilities of each example, computed at most `budget` tokens at a time."""
        parts: list[Tensor] = []
        for batch in (PackedBatch(examples[span]) for span in split_by_budget(examples, budget)):
            cache = self.activation_cache(len(batch.tokens), scheme) if torch.is_grad_enabled() else None
            parts += self.logprobs(batch, scheme, cache).split(batch.lengths)
        return parts

    @contextmanager
    def perturbed(self, scheme: Scheme, size: float) -> Iterator[None]:
        """Run as if every matrix had taken a random step of `size`, as a useless optimiser step would."""
        generator = torch.Generator(self.backend.device).manual_seed(0)

        def perturb(values: Tensor) -> Tensor:
            return values + values.new_empty(values.shape).uniform_(-2 * size, 2 * size, generator=generator)

        try:
            for matrix in self.matrices:
                matrix.repack(scheme, perturb)
            yield
        finally:
            for matrix in self.matrices:
                matrix.repack(scheme)

    def _states(self, batch: PackedBatch, scheme: Scheme, activation_cache: ActivationCache | None) -> Tensor:
        """What the head reads, for each scored token."""
        if torch.is_grad_enabled():
            for module in self._decoder.modules():
                if isinstance(module, torch.nn.Embedding) and module.weight.requires_grad:
                    gradient_of(module.weight)  # or it would start out sparse
            # Made amid the backward pass, these would pin its freed activations in the heap.
            for parameter in self.adapters.parameters.values() if self.adapters else ():
                gradient_of(parameter)
        rows = batch.activation_rows
        if rows is None:
            rows = torch.arange(len(batch.tokens), device=self.backend.device)
        replay = None if activation_cache is None else Replaying(activation_cache, rows)
        activations = (
            Recording(activation_cache, rows)
            if activation_cache and batch.activation_rows is None
            else replay
        )
        now = replace(self._pass_over(batch, scheme), activations=activations, backward_activations=replay)
        return ops.take(self._hidden(batch.tokens, now), batch.logit_indices)

    def _pass_over(self, batch: PackedBatch, scheme: Scheme) -> Pass:
        cache = KVCache(batch.slots, batch.states, lasting=False)
        runs = batch.prompt_runs, batch.response_runs
        now = Pass(self.backend, scheme, None, None, batch.slot_mapping, cache, batch.longest_sequence, runs)
        if self.vision and self.vision.positions and batch.with_images:
            shifts = self.vision.positions.shifts(batch.slot_mapping, batch.with_images)
            return replace(now, shifts=shifts.to(self.backend.device))
        return now

    def _chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        step = logit_rows(self.head.widths[0], self.backend)
        spans = (slice(start, start + step) for start in range(0, len(hidden), step))
        return zip(spans, hidden.split(step), strict=False)

    def _hidden(self, tokens: Tensor, now: Pass, only_text: bool = False) -> Tensor:
        assert now.slot_mapping is not None
        for matrix in self.matrices:
            matrix.refresh(now.scheme)
        positions = (now.slot_mapping[:, 1] + now.slot_mapping[:, 3]).long()
        positions = positions[None] if now.shifts is None else (positions + now.shifts.T)[:, None]
        inputs = self.vision.embed(tokens, only_text) if self.vision else {"input_ids": tokens[None]}
        with now.running():
            output = self._decoder(**inputs, position_ids=positions, use_cache=False)
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, config = ops.linear(self.head, hidden), self.model.config
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if factor := getattr(config.get_text_config(), "logit_scale", None):
            logits = logits * factor
        if cap := getattr(config.get_text_config(), "final_logit_softcapping", None):
            logits = ops.activate("tanh", logits / cap) * cap
        return logits

    def _score(self, batch: PackedBatch, span: slice, hidden: Tensor) -> Tensor:
        return self._score_logits(batch, span, self._logits(hidden))

    def _score_logits(self, batch: PackedBatch, span: slice, logits: Tensor) -> Tensor:
        logits = support.restrict(logits, batch.supports[span])
        return ops.score(logits, batch.temperatures[span], batch.targets[span])

    def _place(self, as_saved: bool, frozen: bool, narrow_embedding: bool) -> None:
        """On the device, in fp32. A frozen matrix is only read to be quantized, so it keeps its type."""
        matrices = {id(weight.parameter) for weight in self.weights.values()}
        embedding, narrow = self.model.get_input_embeddings(), None
        matrices.discard(id(embedding.weight))
        if narrow_embedding and patch.has_plain_embedding(self.model):
            narrow = embedding.weight
            embedding.register_forward_hook(lambda module, ids, rows: rows.float())
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            is_matrix = id(tensor) in matrices
            if not (is_matrix and as_saved):
                upcast = tensor.is_floating_point() and not (is_matrix and frozen) and tensor is not narrow
                moved = tensor.data.to(self.backend.device, torch.float32 if upcast else None)
                if moved.data_ptr() != tensor.data_ptr():
                    memory.page_out(tensor)
                tensor.data = moved.contiguous() if upcast else moved


def _with_padded_runs(now: Pass, runs: Tensor) -> Pass:
    """A graph's padding repeats the last run, which must not advance its state again."""
    origins, runs = runs[:, 0], runs.clone()
    runs[:, 1] *= origins == torch.arange(len(runs), device=runs.device)
    return replace(now, runs=(runs[:0], runs), origins=origins)
