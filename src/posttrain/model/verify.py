"""Loads a model onto our kernels, and checks an unfamiliar one against plain `transformers`."""

import gc
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from posttrain.core.errors import UserError
from posttrain.data import Example
from posttrain.kernels import memory
from posttrain.model import Lora, ModelSource, Network, PackedBatch, patch, recurrent
from posttrain.quant import UNPACKED, Scheme, gradient_of

logger = logging.getLogger(__name__)

TESTED_FAMILIES = frozenset(
    [
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "gpt2",
        "granite",
        "granitemoe",
        "lfm2",
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_5_text",
        "qwen3_moe",
    ]
)
"""The test suite holds these to plain `transformers`. Any other family is compared with it when it loads."""

TESTED_VISION_FAMILIES = frozenset(["aya_vision", "idefics3", "qwen3_5"])

_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 0.02
_WINDOWS, _SHORT_WINDOW = ("sliding_window", "attention_chunk_size"), 5
_ATTENTION_KINDS = {"attention", "full_attention", "sliding_attention"}

Divide = Callable[[Network, Scheme], None]
"""Shares out a network's matrices among processes. It gets them as they were saved, before any is packed."""


@memory.explaining_shortage()
@memory.without_holes()
def load_network(
    source: ModelSource,
    scheme: Scheme,
    lora: Lora | None = None,
    *,
    frozen: bool = False,
    divide: Divide | None = None,
) -> Network:
    """A model that is `frozen`, or is the packed base of its adapters, keeps no masters once it is packed."""
    if frozen and not scheme.on_masters:
        lora = source.own_lora
    packed_only = not scheme.on_masters and (frozen or (lora is not None and lora.base == "packed"))
    load = partial(source.load, as_saved=bool(lora or divide or packed_only), merge_adapter=lora is None)
    text_is_tested = source.config.get_text_config().model_type in TESTED_FAMILIES and not source.has_own_code
    if not text_is_tested or (source.sees and source.config.model_type not in TESTED_VISION_FAMILIES):
        _compare_with_transformers(source, load())
        gc.collect()  # a network refers to itself, so nothing else would free that copy before the next loads
    network = Network(
        load(),
        lora,
        frozen=frozen,
        image_store=source.tokenizer.image_store,
        as_saved=bool(divide or packed_only),
        narrow_embedding=packed_only,
    )
    if network.adapters and source.adapter:
        network.adapters.load(source.adapter, source.adapter_config)
    if network.adapters and source.snapshot and source.snapshot.has_weights:
        network.adapters.temporary_base = source.snapshot
    if packed_only:
        network.keep_only_packed(scheme)
    if divide:
        divide(network, scheme)
    network.probe_layout(scheme)
    return network


@torch.enable_grad()
def _compare_with_transformers(source: ModelSource, model: Any) -> None:
    """Both sides compute in fp32, but neither holds a second copy of the weights. It uses up `model`.

    The gradients of the norms are compared too, as they come back through every layer.
    """
    ids, image_store = arbitrary_ids(source.tokenizer.vocabulary, 12), source.tokenizer.image_store
    try:
        prompt, inputs = (
            image_store.dummy_input() if image_store else (ids[:4], {"input_ids": torch.tensor([ids[:4]])})
        )
        for layer in patch.layers_of(patch.decoder_of(model)):  # A large model need not fit in memory whole.
            layer.register_forward_hook(_page_out)
        # Two responses to one prompt: a layer that mixes tokens outside attention would leak between them.
        examples = [Example(prompt, part) for part in (ids[4:8], ids[8:])]
        _shorten_windows(model)
        model.requires_grad_(False)
        vectors = [each for each in patch.decoder_of(model).parameters() if each.dim() == 1]
        with in_fp32_by_turns(model):
            for each in vectors:
                each.requires_grad_()
            expected = torch.cat([_plain_logprobs(model, inputs, each.token_ids) for each in examples])
            theirs = _gradient(expected, vectors)
        network = Network(model, frozen=True, image_store=image_store)
        for each in vectors:
            each.requires_grad_()
        if network.probe_layout(UNPACKED).repeated:
            raise ValueError("it runs a layer more than once")
        found = network.logprobs(PackedBatch(examples), UNPACKED)
        if not (gap := float((found - expected).detach().abs().max())) < _TOLERANCE:
            raise ValueError(f"its log-probabilities differ from those of transformers by {gap:.1e}")
        if not (_gradient(found, vectors) - theirs).norm() <= _GRADIENT_TOLERANCE * theirs.norm():
            raise ValueError("its gradients differ from those of transformers")
    except Exception as error:  # an architecture that we have never seen can fail in any way
        if memory.shortage(error):
            raise
        raise UserError(
            f"posttrain cannot run --model {source.name}, a {source.config.model_type} model "
            f"({_missing_kernel(model) or error}). "
            "Many families work, and these are tested: "
            f"{', '.join(sorted(TESTED_FAMILIES | TESTED_VISION_FAMILIES))}."
        ) from error


def _shorten_windows(model: Any) -> None:
    """A real window has thousands of tokens. With a short one, a few tokens show whether we honour it."""
    decoder = patch.decoder_of(model)
    for holder in (decoder.config, *decoder.modules()):
        for name in (name for name in _WINDOWS if getattr(holder, name, None)):
            setattr(holder, name, _SHORT_WINDOW)


def _gradient(logprobs: torch.Tensor, vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    if not vectors:
        return torch.zeros(1)
    logprobs.sum().backward()
    gradient = torch.cat([gradient_of(each).cpu() for each in vectors])
    for each in vectors:
        each.grad = None
    return gradient


def _missing_kernel(model: Any) -> str | None:
    """Says in words what a model that failed the check has and we lack, if that is plain to see."""
    decoder = patch.decoder_of(model)
    holders = [each for each in decoder.modules() if any(type(c) is torch.nn.Conv1d for c in each.children())]
    if strangers := [type(each).__name__ for each in holders if not recurrent.rules_of(each)]:
        return f"its {strangers[0]} layers carry a state, by a rule for which posttrain has no kernel"
    if kinds := {*(getattr(decoder.config, "layer_types", None) or ())} - _ATTENTION_KINDS:
        return None if holders else f"posttrain has no kernel for its {min(kinds)} layers"
    return None


def _page_out(layer: Any, inputs: Sequence[torch.Tensor], _: object) -> None:
    """Frees a layer's pages now, and again once the backward pass has gone through it."""

    def free(_: object = None) -> None:
        for parameter in layer.parameters():
            memory.page_out(parameter)

    free()
    if inputs and inputs[0].requires_grad:
        inputs[0].register_hook(free)


@contextmanager
def in_fp32_by_turns(model: Any) -> Iterator[None]:
    """Each matrix is in fp32 only while its module runs, forward or backward. The rest stay in fp32."""
    widened: dict[int, torch.Tensor] = {}
    saved = {
        module: [(each.parameter, each.parameter.data) for each in patch.weights_of(module).values()]
        for module in patch.decoder_of(model).modules()
    }

    def widen(module: Any, *_: object) -> None:
        for parameter, values in saved[module]:
            parameter.data = values.float()
            widened[parameter.untyped_storage().data_ptr()] = values

    def restore(module: Any, *_: object) -> None:
        for parameter, values in saved[module]:
            widened.pop(parameter.untyped_storage().data_ptr(), None)
            parameter.data = values

    def for_backward(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        values, kept = widened.get(tensor.untyped_storage().data_ptr()), tensor.detach()
        if values is None or values.dtype == torch.float32:
            return lambda: kept
        view = tensor.size(), tensor.stride(), tensor.storage_offset()
        return lambda: values.float().as_strided(*view)

    matrices = {parameter for pairs in saved.values() for parameter, _ in pairs}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in matrices:
            tensor.data = tensor.data.float()
    with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(for_backward, operator.call):
        for module in saved:
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        yield


def _plain_logprobs(model: Any, prompt: Mapping[str, Any], response: Sequence[int]) -> torch.Tensor:
    targets = torch.tensor([response])
    added = {"input_ids": targets, "mm_token_type_ids": torch.zeros_like(targets)}
    longer = {name: torch.cat([prompt[name], each], dim=1) for name, each in added.items() if name in prompt}
    logits = model(**{**prompt, **longer}).logits
    return logits[0, -len(response) - 1 : -1].log_softmax(1).gather(1, targets.T)[:, 0]


def arbitrary_ids(vocabulary: int, count: int) -> list[int]:
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(count)).tolist()
