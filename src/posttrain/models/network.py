"""The one model that both samples and learns."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from posttrain import kernels
from posttrain.models import ops, recognise, support
from posttrain.models.batch import Example, PackedBatch, split_by_budget
from posttrain.models.cache import Cache
from posttrain.models.lora import Adapters, Lora
from posttrain.models.passes import Pass
from posttrain.models.size import logit_rows
from posttrain.models.swap import swap_ops
from posttrain.models.tape import Recording, Replaying, Surveying, Tape, Track
from posttrain.quant import Matrix, Scheme, gradient_of


class Network:
    def __init__(self, model: Any, lora: Lora | None = None, *, frozen: bool = False) -> None:
        """Takes over `model`, which from here on runs only through this class."""
        self.model = model.eval()  # no dropout
        self.backend = kernels.backend()
        self.weights = {
            f"{module_name}.{name}": weight
            for module_name, module in model.named_modules()
            for name, weight in recognise.weights_of(module).items()
        }
        head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        self._upcast_all_but_frozen_matrices(frozen or lora is not None)
        self.adapters = None if lora is None else Adapters(model, self.weights, head, lora)
        self.head = Matrix(self.backend, [self.weights[f"{head}.weight"]], role="head")
        self.matrices = [*swap_ops(model, self.weights, self.backend), self.head]
        self._tracks: dict[Hashable, Track] = {}

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def parameters(self) -> dict[str, Tensor]:
        """The tensors that training changes."""
        return self.adapters.parameters if self.adapters else dict(self.model.named_parameters())

    def hidden_matrices(self) -> set[str]:
        """The names of the trained matrices that lie between the embedding and the head."""
        if self.adapters:
            return set(self.adapters.parameters)
        inner = {id(weight.parameter) for m in self.matrices if m.role == "body" for weight in m.weights}
        return {name for name, parameter in self.parameters().items() if id(parameter) in inner}

    def unquantized(self) -> list[str]:
        """The matrices that no scheme quantizes. Tables that are only looked up are not among them."""
        covered = {id(weight.parameter) for m in self.matrices if m.role != "router" for weight in m.weights}
        covered |= {id(each.weight) for each in self.model.modules() if isinstance(each, torch.nn.Embedding)}
        return [
            name for name, each in self.model.named_parameters() if each.dim() > 1 and id(each) not in covered
        ]

    def survey(self, scheme: Scheme) -> Surveying:
        """Run one token, and note each costly operation. This comes before any tape is made."""
        deck, zero = Surveying(), torch.zeros(1, dtype=torch.int64)
        now = Pass(self.backend, scheme, deck, None, torch.zeros(1, 4, dtype=torch.int32), Cache(1))
        with torch.no_grad():
            self._hidden(zero, now)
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
        cache: Cache,
        tape: Tape | None = None,
        tape_rows: Tensor | None = None,
    ) -> Tensor:
        """Add tokens to the cache, and return the logits that follow those at `sources`."""
        deck = None if tape is None or tape_rows is None else Recording(tape, tape_rows)
        hidden = self._hidden(tokens, Pass(self.backend, scheme, deck, None, places, cache))
        with Pass(self.backend, scheme).running():
            return self._logits(hidden.index_select(0, sources))

    def logprobs(self, batch: PackedBatch, scheme: Scheme, tape: Tape | None = None) -> Tensor:
        """Of the batch's scored tokens. Their gradient, if enabled, goes straight to the parameters' `.grad`.

        A batch that has `tape_rows` is replayed from `tape`. Its values are known already, so zeros stand in
        for them and carry the gradient. Any other is computed, and written over `tape` if there is one.
        """
        replaying = batch.tape_rows is not None
        rows = torch.arange(len(batch.tokens)) if batch.tape_rows is None else batch.tape_rows
        if torch.is_grad_enabled():
            tape = tape or self.tape(len(rows), scheme)
            for parameter in self.parameters().values():
                gradient_of(parameter)  # or an embedding's would start out sparse
        replay = None if tape is None else Replaying(tape, rows)
        deck = replay if tape is None or replaying else Recording(tape, rows)
        now = Pass(self.backend, scheme, deck, replay, batch.places, Cache(batch.slots, lasting=False))
        hidden = self._hidden(batch.tokens, now).index_select(0, batch.sources)

        # Logits are too large to keep, so each chunk's are computed again on the way back.
        step, chunks = logit_rows(self.head.widths[0]), []
        with Pass(self.backend, scheme).running():
            for start, states in zip(range(0, len(hidden), step), hidden.split(step), strict=False):
                score = partial(self._score, batch, slice(start, start + step))
                chunks.append(ops.replayed(score, states, torch.zeros(len(states)) if replaying else None))
        return torch.cat(chunks) if chunks else torch.empty(0)

    def score(self, examples: Sequence[Example], scheme: Scheme, budget: int) -> list[Tensor]:
        """The log-probabilities of each example, computed at most `budget` tokens at a time."""
        batches = (PackedBatch(examples[span]) for span in split_by_budget(examples, budget))
        return [part for batch in batches for part in self.logprobs(batch, scheme).split(batch.lengths)]

    @contextmanager
    def disturbed(self, scheme: Scheme, size: float) -> Iterator[None]:
        """Run as if every matrix had taken a random step of `size`, as a useless optimiser step would."""
        generator = torch.Generator().manual_seed(0)

        def disturb(values: Tensor) -> Tensor:
            return values + torch.empty(values.shape).uniform_(-2 * size, 2 * size, generator=generator)

        try:
            for matrix in self.matrices:
                matrix.repack(scheme, disturb)
            yield
        finally:
            for matrix in self.matrices:
                matrix.repack(scheme)

    def save(self, folder: Path) -> None:
        """The master weights in the format of `transformers`, or the adapters in that of `peft`."""
        if self.adapters:
            self.adapters.save(folder)
            return
        # transformers refuses to save some generation settings that it loads, such as top-k without sampling.
        generation, self.model.generation_config = self.model.generation_config, GenerationConfig()
        try:
            self.model.save_pretrained(folder)
        finally:
            self.model.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")

    def _hidden(self, tokens: Tensor, now: Pass) -> Tensor:
        assert now.places is not None
        for matrix in self.matrices:
            matrix.refresh(now.scheme)
        positions = (now.places[:, 1] + now.places[:, 3]).long()
        with now.running():
            output = self.model.base_model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False
            )
        hidden: Tensor = output.last_hidden_state.squeeze(0)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits, config = ops.linear(self.head, hidden), self.model.config
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if factor := getattr(config, "logit_scale", None):
            logits = logits * factor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = ops.activate("tanh", logits / cap) * cap
        return logits

    def _score(self, batch: PackedBatch, span: slice, hidden: Tensor) -> Tensor:
        logits = support.restrict(self._logits(hidden), batch.supports[span])
        return ops.score(logits, batch.temperatures[span], batch.targets[span])

    def _upcast_all_but_frozen_matrices(self, frozen: bool) -> None:
        """A frozen matrix is only ever read to be quantized, so it can stay as small as it was saved."""
        small = {id(weight.parameter) for weight in self.weights.values() if frozen}
        small.discard(id(self.model.get_input_embeddings().weight))
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            if tensor.is_floating_point() and id(tensor) not in small:
                tensor.data = tensor.data.float().contiguous()
