"""`Policy`: one model that samples and learns through one set of kernels. Our own trainers call it too."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import torch
from torch import Tensor

from posttrain import kernels
from posttrain.core import objects
from posttrain.core.errors import UserError, located
from posttrain.data import Example, Rollout, UnusableRow
from posttrain.kernels import memory
from posttrain.model import (
    ActivationCache,
    Lora,
    ModelSize,
    ModelSource,
    PackedBatch,
    Prompt,
    Template,
    ops,
    split_by_budget,
    verify,
)
from posttrain.model.saving import save_folder
from posttrain.model.size import logit_rows
from posttrain.quant import SCHEMES, fastest_scheme
from posttrain.runs import trained_settings
from posttrain.sampler import ActivationAllocator, Interlocutor, Sampler, SamplingParams
from posttrain.sampler.sampling import Completion

logger = logging.getLogger(__name__)

Loss = Callable[[Sequence[Example], Tensor], Tensor]
"""Takes a micro-batch of examples and the log-probabilities of their trained tokens, [tokens], end to end.
Returns their part of the loss, as a scalar."""


class Policy:
    def __init__(
        self,
        source: ModelSource,
        quant: str = "w8a16",
        lora: Lora | None = None,
        *,
        exact: bool = True,
        frozen: bool = False,
        divide: verify.Divide | None = None,
    ) -> None:
        """Use `Policy.load`. One that need not be `exact` is not checked, and at `none` packs no copy.

        One that is `frozen` holds only its packed weights, and cannot learn.
        """
        if quant not in SCHEMES:
            raise UserError(f"Unknown quantization {quant!r}. Choose one of {', '.join(SCHEMES)}.")
        self.quant, self.tokenizer = quant, source.tokenizer
        self.template = Template.of(source.tokenizer, trained_settings(source.name) | {"template": "auto"})
        """Puts chat messages to the model, with the system turn and options that its run was trained with."""
        is_packed_only = frozen or (lora is not None and lora.base == "packed")
        self.scheme = SCHEMES[quant] if exact or is_packed_only else fastest_scheme(quant)
        self._calibration = source.calibration if self.scheme.weight_bits == 4 else None
        self.learner_scheme = self.scheme
        """The precision of `logprobs` and `backward`, which `--align off` sets to fp32."""
        backend = kernels.backend()
        self.micro_batch_tokens = backend.sizes.micro_batch_tokens
        self.gradient_checkpointing = False
        """Whether `backward` keeps only each layer's input, and computes the rest again."""
        self.after_backward: Callable[[], None] = lambda: None
        """Is called after each micro-batch, so that a sharded run can send off its gradients."""
        self._caches: dict[str, ActivationCache] = {}
        self._allocator: ActivationAllocator | None = None
        self._kept: dict[int, tuple[list[int], list[int]]] = {}
        if self.scheme.floating and not backend.has_fp8:
            raise UserError(
                "--quant fp8 needs an NVIDIA GPU of the Ada or Hopper generation, or later. Use w8a8."
            )
        self.network = verify.load_network(source, self.scheme, lora, frozen=frozen, divide=divide)
        size = ModelSize.of(self.network.model)
        token_bytes = size.cached_per_token * self.scheme.cache_dtype.itemsize
        cache_slots = memory.free_bytes(backend.device) // 4 // token_bytes
        self.sampler = Sampler(
            self.network, self.tokenizer, self.scheme, cache_slots, size.sequences(backend)
        )
        self.exact = exact and _is_exact(self.sampler)
        """Whether sampler and learner gave the same bits on this model, when it was loaded."""
        if quant != "none" and (names := self.network.unquantized()):
            listed = ", ".join(sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names}))
            logger.info("%d matrices stay in fp32: %s.", len(names), listed)

    @classmethod
    def load(
        cls,
        model: str | Path | torch.nn.Module,
        quant: str = "w8a16",
        *,
        tokenizer: object = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_base: Literal["merged", "packed"] | None = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> Self:
        """`model` is a Hub id, or a folder with a model, a run or a LoRA adapter, or a loaded model.

        A loaded model is copied. Its `tokenizer` is by default the one that is stored under its name.
        """
        with objects.holding({"model": model, "tokenizer": tokenizer}) as given, kernels.on(device):
            source, lora = ModelSource(given["model"], trust_remote_code=trust_remote_code), None
            own = source.own_lora
            if lora_rank:
                base = lora_base or (own.base if own else "merged")
                lora = Lora(lora_rank, lora_alpha or 2 * lora_rank, base=base)
            elif own and own.base == "packed":  # Merging its adapters would make another policy.
                lora = own
            return cls(source, quant, lora)

    @property
    def backend(self) -> str:
        """The kernels in use, such as `cpu-avx2` or `triton`."""
        return self.network.backend.name

    def parameters(self) -> list[Tensor]:
        """The fp32 tensors to train. Change them in place, and the next pass quantizes them again."""
        return list(self.network.parameters().values())

    def stop_also_at(self, ids: Collection[int]) -> None:
        """Make these end a response, here and in the saved model."""
        self.tokenizer = self.sampler.tokenizer = replace(
            self.tokenizer, stop_ids=self.tokenizer.stop_ids | {*ids}
        )

    def sample(
        self,
        prompts: Iterable[Prompt],
        n: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        seed: int = 0,
        *,
        top_p: float = 1.0,
        top_k: int | None = None,
        stop: str | Sequence[str] = (),
        stop_ids: Iterable[int] = (),
        ignore_eos: bool = False,
    ) -> list[Rollout]:
        """`n` rollouts for each prompt, prompt by prompt. `stop_ids` adds to the model's own end tokens."""
        if isinstance(prompts, str):
            raise UserError("`prompts` is a list of prompts. For one, write [prompt].")
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        ends = frozenset(stop_ids) | (frozenset() if ignore_eos else self.tokenizer.stop_ids)
        sampling = SamplingParams(n, max_new_tokens, temperature, top_p, top_k, stops, ends, (seed,))
        encoded = []
        for index, prompt in enumerate(prompts):
            with located(f"prompts[{index}]"):
                encoded.append(self._encode(prompt))
                self.tokenizer.require_room(len(encoded[-1]), max_new_tokens)
        return self.generate(encoded, sampling)

    def generate(
        self,
        prompt_ids: list[list[int]],
        sampling: SamplingParams,
        on_finished: Callable[[int], None] | None = None,
        interlocutor: Interlocutor | None = None,
        on_step: Callable[[Sequence[Completion]], None] | None = None,
    ) -> list[Rollout]:
        """Is `sample` for prompts that are token ids. `on_finished` is told how many have just ended.

        With an `interlocutor`, a response pauses after each turn, and goes on after the tokens of its reply.
        `on_step` is shown every response so far, after each token.
        """
        sequences = self.sampler.generate(
            prompt_ids, sampling, self._allocator, on_finished, interlocutor, on_step
        )
        rollouts = [self.sampler.rollout(each) for each in sequences]
        for rollout, sequence in zip(rollouts, sequences, strict=True):
            if rows := sequence.activation_rows:
                # A copy of the rollout shares this list. Holding it keeps its id from being reused.
                self._kept[id(rollout.token_ids)] = rollout.token_ids, rows
        return rollouts

    @contextmanager
    def keeping_activations(self, tokens: int) -> Iterator[None]:
        """Keeps the activations of up to this many sampled tokens, so that `backward` needs no forward pass.

        They hold only for the weights that sampled them, so take one optimiser step at most in the block.
        """
        self._allocator = ActivationAllocator(self._cache("sampler", tokens)) if tokens else None
        try:
            yield
        finally:
            self._allocator, self._kept = None, {}

    def has_activations(self, example: Example) -> bool:
        return id(example.token_ids) in self._kept

    def _encode(self, prompt: Prompt) -> list[int]:
        try:
            if isinstance(prompt, str):
                return self.template.ids_of_text(prompt)
            if not prompt or not all(isinstance(each, Mapping) and "role" in each for each in prompt):
                raise UserError(
                    "A prompt is a string, or a list of messages that each have `role` and `content`."
                )
            if not self.tokenizer.has_chat_template:
                raise UserError("The model's tokenizer has no chat template. Give the prompt as text.")
            return self.template.prompt(prompt).ids
        except UnusableRow as reason:
            raise UserError(f"The prompt cannot be used: {reason}.") from None

    def logprobs(self, rollouts: Sequence[Rollout], *, grad: bool = False) -> list[Tensor]:
        """A fresh forward pass: one float32 tensor for each rollout, at its sampling temperature.

        With `grad`, calling `backward` on anything made from them adds to the parameters' `.grad`.
        """
        for index, rollout in enumerate(rollouts):
            ids = [*rollout.prompt_ids, *rollout.token_ids]
            with located(f"rollouts[{index}]"):
                if not rollout.prompt_ids or not all(map(self.tokenizer.knows, {*ids})):
                    raise UserError("It needs a prompt, and token ids from this model's vocabulary.")
                self.tokenizer.require_room(len(rollout.prompt_ids), len(rollout.token_ids))
        with torch.set_grad_enabled(grad):
            return self.network.score(rollouts, self.learner_scheme, self.micro_batch_tokens)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> list[Tensor]:
        """Returns the log-probabilities of each example's trained tokens. Its ids are not checked."""
        return self.network.score(examples, self.learner_scheme, self.micro_batch_tokens)

    @torch.no_grad()
    def total_logprob(self, examples: Sequence[Example]) -> float:
        """Returns the sum of the trained tokens' log-probabilities."""
        batches = (PackedBatch(examples[span]) for span in split_by_budget(examples, self.micro_batch_tokens))
        return sum(float(self.network.logprobs(each, self.learner_scheme).double().sum()) for each in batches)

    @torch.enable_grad()
    def backward(
        self, examples: Sequence[Example], loss: Loss | None = None, *, divisor: float = 1, together: int = 1
    ) -> float:
        """Adds the gradient of a loss, over `divisor`, to the parameters' `.grad`, and returns that loss.

        It takes one micro-batch at a time, so its memory does not grow with the examples. Each run of
        `together` examples stays in one. With no `loss`, it is minus the sum of each trained token's
        log-probability times its advantage. An example without advantages has 1 for each, which makes that
        the cross-entropy.
        """
        total, network, scheme = 0.0, self.network, self.learner_scheme
        for part, batch, cache in self._micro_batches(examples, together):
            if loss is None:
                advantages = per_token(part, "advantages", default=1.0)
                total -= float(
                    (advantages * network.backward(batch, scheme, -advantages / divisor, cache)).sum()
                )
            else:
                sampled = None if batch.activation_rows is None else per_token(part, "logprobs").float()
                value = loss(part, network.logprobs(batch, scheme, cache, sampled))
                (value / divisor).backward()
                total += float(value.detach())
        return total / divisor

    def divergence(
        self,
        teacher: Self,
        examples: Sequence[Example],
        *,
        reverse: bool = False,
        divisor: float = 1,
        grad: bool = False,
    ) -> float:
        """Returns KL(teacher || policy) over the whole vocabulary, summed over the trained tokens.

        With `reverse` it is KL(policy || teacher). With `grad`, it adds its gradient as `backward` does.
        """
        total = 0.0

        def gradient(theirs: Callable[[slice], Tensor], span: slice, logits: Tensor) -> Tensor:
            nonlocal total
            value, of_logits = ops.divergence(logits, theirs(span), reverse)
            total += value
            return of_logits.div_(divisor)

        if grad:
            for _, batch, cache in self._micro_batches(examples):
                theirs = teacher.network.logits_of(batch, teacher.scheme)
                self.network.backward_from_logits(
                    batch, self.learner_scheme, partial(gradient, theirs), cache
                )
            return total / divisor
        rows = logit_rows(self.tokenizer.vocabulary, self.network.backend)
        for batch in (PackedBatch(examples[at]) for at in split_by_budget(examples, self.micro_batch_tokens)):
            theirs, ours = (each.network.logits_of(batch, each.scheme) for each in (teacher, self))
            for span in (slice(start, start + rows) for start in range(0, len(batch.targets), rows)):
                gradient(theirs, span, ours(span))
        return total / divisor

    def _micro_batches(
        self, examples: Sequence[Example], together: int = 1
    ) -> Iterator[tuple[Sequence[Example], PackedBatch, ActivationCache | None]]:
        """Yields each with the cache that holds its activations, or that its forward pass is to fill."""
        kept = [each for each in examples if self.has_activations(each)]
        for alike in (kept, [each for each in examples if not self.has_activations(each)]):
            for part in (alike[span] for span in split_by_budget(alike, self.micro_batch_tokens, together)):
                if self._allocator and alike is kept:
                    rows = [self._kept[id(each.token_ids)][1] for each in part]
                    yield part, PackedBatch(part, rows), self._allocator.activation_cache
                else:
                    batch = PackedBatch(part)
                    size = max(len(batch.tokens), self.micro_batch_tokens)
                    yield part, batch, None if self.gradient_checkpointing else self._cache("learner", size)
                self.after_backward()

    def _cache(self, user: str, rows: int) -> ActivationCache:
        """Each activation cache is made once, and again only to grow, or if the sampler needs its memory."""
        if user == "learner" and self.sampler.frees_cache:
            return self.network.activation_cache(rows, self.learner_scheme)
        if user not in self._caches or self._caches[user].rows < rows:
            self._caches[user] = self.network.activation_cache(rows, self.learner_scheme)
        return self._caches[user]

    def requantize(self) -> None:
        """Packs the master weights into their low-bit copies. A pass repacks any that is outdated."""
        for matrix in self.network.matrices:
            matrix.refresh(self.scheme)

    def save(self, folder: str | Path) -> None:
        """Write the tokenizer, and the master weights for `transformers` or the adapters for `peft`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_folder(
            self.network.model, self.tokenizer, Path(folder), self.network.adapters, self._calibration
        )


def per_token(examples: Sequence[Example], name: str, default: float = 0.0) -> Tensor:
    """Returns the `logprobs` or `advantages` of the examples' trained tokens, [tokens], in float64."""
    parts = (each.trained(getattr(each, name) or [default] * len(each.token_ids)) for each in examples)
    return torch.tensor([value for part in parts for value in part], dtype=torch.float64)


def _is_exact(sampler: Sampler) -> bool:
    """Decode a ragged batch token by token, then score it in bulk, in another order."""
    prompts = [verify.arbitrary_ids(sampler.tokenizer.vocabulary, length) for length in (5, 2)]
    rollouts = sampler.sample(prompts, SamplingParams(n=2, max_new_tokens=3))[:0:-1]
    if sampler.network.backend.device.type != "cpu":  # enough rows for the tiles that large batches get
        rollouts *= sampler.batch // 4
    with torch.no_grad():
        scored = torch.cat(sampler.network.score(rollouts, sampler.scheme, budget=4096))
    gap = float(
        (scored - torch.tensor([each for rollout in rollouts for each in rollout.logprobs])).abs().max()
    )
    if gap:
        logger.warning(
            "This model failed the self-check: sampler and learner differ by %.1e, as part of it has "
            "no kernel of ours, or this device does not keep ours to one order of sums. "
            "RL will train it with an importance correction.",
            gap,
        )
    return gap == 0
