"""The one model that both samples and learns."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from posttrain import kernels
from posttrain.models import ops, recognise, support
from posttrain.models.batch import Example, PackedBatch, reach_of, split_by_budget
from posttrain.models.cache import KVCache
from posttrain.models.gallery import Gallery
from posttrain.models.graphs import Graphs
from posttrain.models.lora import Adapters, Lora
from posttrain.models.passes import Pass
from posttrain.models.size import logit_rows
from posttrain.models.swap import swap_ops
from posttrain.models.tape import Recording, Replaying, Surveying, Tape, Track
from posttrain.models.vision import Vision
from posttrain.quant import Matrix, Scheme, gradient_of

_LEAST_GRAPH_REACH = 2048  # a graph serves the positions that the rotary table held when it was captured


class Network:
    def __init__(
        self,
        model: Any,
        lora: Lora | None = None,
        *,
        frozen: bool = False,
        gallery: Gallery | None = None,
        as_saved: bool = False,
    ) -> None:
        """Takes over `model`, which from here on runs only through this class.

        With `as_saved`, its matrices are left for the caller to convert and place.
        """
        self.backend = kernels.backend()
        self.model = model.eval()  # no dropout
        self._decoder, output = recognise.decoder_of(model), model.get_output_embeddings()
        prefix, head = recognise.name_of(model, self._decoder), recognise.name_of(model, output)
        self.vision = Vision(model, gallery) if gallery else None
        self.weights = {
            f"{module_name}.{name}": weight
            for module_name, module in (*self._decoder.named_modules(prefix=prefix), (head, output))
            for name, weight in recognise.weights_of(module).items()
        }
        if frozen:
            model.requires_grad_(False)
        self._place(as_saved, frozen=frozen or lora is not None)
        self.adapters = None if lora is None else Adapters(model, self.weights, head, lora)
        self.head = Matrix(self.backend, [self.weights[f"{head}.weight"]], role="head")
        self.matrices = [*swap_ops(self._decoder, self.weights, self.backend, prefix), self.head]
        self._tracks: dict[Hashable, Track] = {}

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
        named = self._decoder.named_parameters(recognise.name_of(self.model, self._decoder))
        return [name for name, each in named if each.dim() > 1 and id(each) not in covered]

    def survey(self, scheme: Scheme) -> Surveying:
        """Run one token, and note each costly operation. This comes before any tape is made."""
        deck, place = Surveying(), torch.zeros(1, 4, dtype=torch.int32, device=self.backend.device)
        with torch.no_grad():
            self._hidden(place[:, 0].long(), Pass(self.backend, scheme, deck, None, place, KVCache(1)))
        self._tracks = deck.tracks
        return deck

    def tape(self, rows: int, scheme: Scheme) -> Tape:
        return Tape(self.backend, self._tracks, rows, exact=not scheme.integer_backward)

    @torch.no_grad()
    def next_logits(
        self,
        tokens: Tensor,
        places: Tensor,
        sources: Tensor,
        scheme: Scheme,
        cache: KVCache,
        tape: Tape | None = None,
        tape_rows: Tensor | None = None,
    ) -> Tensor:
        """Adds `tokens` to the cache, and returns the logits that follow those at `sources`.

        `tokens` and `tape_rows` are [tokens], `places` is [tokens, 4], and the result is [sources,
        vocabulary]. `sources` must ascend.
        """
        device, reach = self.backend.device, reach_of(places)
        only_decodes = len(sources) == len(tokens) and bool(places[:, 1].all())
        if as_graph := device.type != "cpu" and not scheme.on_masters and only_decodes:
            reach = max(_LEAST_GRAPH_REACH, 1 << (reach - 1).bit_length())

        def run(tokens: Tensor, places: Tensor, tape_rows: Tensor | None = None) -> Tensor:
            deck = None if tape is None or tape_rows is None else Recording(tape, tape_rows)
            hidden = self._hidden(
                tokens, Pass(self.backend, scheme, deck, None, places, cache, reach), as_graph
            )
            with Pass(self.backend, scheme).running():
                return self._logits(hidden if as_graph else hidden.index_select(0, sources.to(device)))

        inputs = [each for each in (tokens, places, tape_rows) if each is not None]
        if not as_graph:
            return run(*(each.to(device) for each in inputs))
        cache.graphs = cache.graphs or Graphs(device)
        return cache.graphs.run((scheme, tape, reach), run, inputs)

    def logprobs(self, batch: PackedBatch, scheme: Scheme, tape: Tape | None = None) -> Tensor:
        """Of the batch's scored tokens, on the CPU. Their gradient goes straight to the parameters' `.grad`.

        A batch that has `tape_rows` is replayed from `tape`. Its values are known already, so zeros stand in
        for them and carry the gradient. Any other is computed, and written over `tape` if there is one.
        """
        if torch.is_grad_enabled():
            tape = tape or self.tape(len(batch.tokens), scheme)
        batch, chunks = batch.to(self.backend.device), []
        with Pass(self.backend, scheme).running():
            # Logits are too large to keep, so each chunk's are computed again on the way back.
            for span, states in self._chunks(self._states(batch, scheme, tape)):
                known = None if batch.tape_rows is None else states.new_zeros(len(states))
                chunks.append(ops.replayed(partial(self._score, batch, span), states, known))
        return torch.cat(chunks).cpu() if chunks else torch.empty(0)

    @torch.enable_grad()
    def backward(self, batch: PackedBatch, scheme: Scheme, weight: float, tape: Tape | None) -> Tensor:
        """Add the gradient of `weight` times the sum of the log-probabilities, and return them.

        The weight being known, logits are computed only once. With no tape, each layer is computed twice.
        """
        batch = batch.to(self.backend.device)
        hidden, chunks, gradients = self._states(batch, scheme, tape), [], list[Tensor]()
        with Pass(self.backend, scheme).running():
            for span, states in self._chunks(hidden.detach()):
                values = self._score(batch, span, states.requires_grad_())
                gradients += torch.autograd.grad(values, states, torch.full_like(values, weight))
                chunks.append(values.detach())
        hidden.backward(torch.cat(gradients))
        return torch.cat(chunks).cpu()

    def score(self, examples: Sequence[Example], scheme: Scheme, budget: int) -> list[Tensor]:
        """The log-probabilities of each example, computed at most `budget` tokens at a time."""
        batches = (PackedBatch(examples[span]) for span in split_by_budget(examples, budget))
        return [part for batch in batches for part in self.logprobs(batch, scheme).split(batch.lengths)]

    @contextmanager
    def disturbed(self, scheme: Scheme, size: float) -> Iterator[None]:
        """Run as if every matrix had taken a random step of `size`, as a useless optimiser step would."""
        generator = torch.Generator(self.backend.device).manual_seed(0)

        def disturb(values: Tensor) -> Tensor:
            return values + values.new_empty(values.shape).uniform_(-2 * size, 2 * size, generator=generator)

        try:
            for matrix in self.matrices:
                matrix.repack(scheme, disturb)
            yield
        finally:
            for matrix in self.matrices:
                matrix.repack(scheme)

    def _states(self, batch: PackedBatch, scheme: Scheme, tape: Tape | None) -> Tensor:
        """What the head reads, for each scored token."""
        if torch.is_grad_enabled():
            for module in self._decoder.modules():
                if isinstance(module, torch.nn.Embedding) and module.weight.requires_grad:
                    gradient_of(module.weight)  # or it would start out sparse
        rows = batch.tape_rows
        if rows is None:
            rows = torch.arange(len(batch.tokens), device=self.backend.device)
        replay = None if tape is None else Replaying(tape, rows)
        deck = Recording(tape, rows) if tape and batch.tape_rows is None else replay
        now = Pass(
            self.backend, scheme, deck, replay, batch.places, KVCache(batch.slots, lasting=False), batch.reach
        )
        return ops.take(self._hidden(batch.tokens, now), batch.sources)

    def _chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        step = logit_rows(self.head.widths[0], self.backend)
        spans = (slice(start, start + step) for start in range(0, len(hidden), step))
        return zip(spans, hidden.split(step), strict=False)

    def _hidden(self, tokens: Tensor, now: Pass, only_text: bool = False) -> Tensor:
        assert now.places is not None
        for matrix in self.matrices:
            matrix.refresh(now.scheme)
        positions = (now.places[:, 1] + now.places[:, 3]).long()
        inputs = (
            {"inputs_embeds": self.vision.embed(tokens, only_text)[None]}
            if self.vision
            else {"input_ids": tokens[None]}
        )
        with now.running():
            output = self._decoder(**inputs, position_ids=positions[None], use_cache=False)
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, config = ops.linear(self.head, hidden), self.model.config
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if factor := getattr(config.get_text_config(), "logit_scale", None):
            logits = logits * factor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = ops.activate("tanh", logits / cap) * cap
        return logits

    def _score(self, batch: PackedBatch, span: slice, hidden: Tensor) -> Tensor:
        logits = support.restrict(self._logits(hidden), batch.supports[span])
        return ops.score(logits, batch.temperatures[span], batch.targets[span])

    def _place(self, as_saved: bool, frozen: bool) -> None:
        """On the device, in fp32. A frozen matrix is only read to be quantized, so it keeps its type."""
        matrices = {id(weight.parameter) for weight in self.weights.values()}
        matrices.discard(id(self.model.get_input_embeddings().weight))
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            is_matrix = id(tensor) in matrices
            if not (is_matrix and as_saved):
                upcast = tensor.is_floating_point() and not (is_matrix and frozen)
                moved = tensor.data.to(self.backend.device, torch.float32 if upcast else None)
                tensor.data = moved.contiguous() if upcast else moved
