"""Start-up checks on the loaded model: that our ops compute it, and that sampler and learner agree."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from posttrain.core.errors import UserError
from posttrain.kernels import memory
from posttrain.models import Lora, ModelSource, Network, PackedBatch, recognise
from posttrain.quant import UNPACKED, Scheme
from posttrain.rollout import Rollout, Sampler, SamplingParams

logger = logging.getLogger(__name__)

TESTED_FAMILIES = frozenset(
    [
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "granite",
        "granitemoe",
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
    ]
)
"""The test suite holds these to plain `transformers`. Any other family is compared with it when it loads."""

TESTED_VISION_FAMILIES = frozenset(["aya_vision", "idefics3"])

_TOLERANCE = 2e-3

Divide = Callable[[Network, Scheme], None]
"""Shares out a network's matrices among processes. It gets them as they were saved, before any is packed."""


@memory.explaining_shortage()
@memory.without_holes()
def faithful_network(
    source: ModelSource,
    scheme: Scheme,
    lora: Lora | None = None,
    *,
    frozen: bool = False,
    divide: Divide | None = None,
) -> Network:
    load = partial(source.load, as_saved=bool(lora or divide), merge_adapter=lora is None)
    text_is_tested = source.config.get_text_config().model_type in TESTED_FAMILIES and not source.has_own_code
    if not text_is_tested or (source.sees and source.config.model_type not in TESTED_VISION_FAMILIES):
        _compare_with_transformers(source, load())
        gc.collect()  # a network refers to itself, so nothing else would free that copy before the next loads
    network = Network(load(), lora, frozen=frozen, gallery=source.tokens.gallery, as_saved=bool(divide))
    if network.adapters and source.adapter:
        network.adapters.load(source.adapter, source.adapter_config)
    if divide:
        divide(network, scheme)
    network.survey(scheme)
    return network


def is_exact(sampler: Sampler) -> bool:
    """Decode a ragged batch token by token, then score it in bulk, in another order."""
    prompts = [_arbitrary_ids(sampler.tokens.vocabulary, length) for length in (5, 2)]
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


@torch.no_grad()
def _compare_with_transformers(source: ModelSource, model: Any) -> None:
    """Both sides compute in fp32, but neither holds a second copy of the weights. It uses up `model`."""
    ids, gallery = _arbitrary_ids(source.tokens.vocabulary, 12), source.tokens.gallery
    try:
        prompt, inputs = gallery.specimen() if gallery else (ids[:4], {"input_ids": torch.tensor([ids[:4]])})
        # Two responses to one prompt: a layer that mixes tokens outside attention would leak between them.
        examples = [Rollout(prompt, part, [], "", "length", 1.0, 0.0) for part in (ids[4:8], ids[8:])]
        with _in_fp32_by_turns(model):
            expected = torch.cat([_plain_logprobs(model, inputs, each.token_ids) for each in examples])
        network = Network(model, frozen=True, gallery=gallery)
        if network.survey(UNPACKED).repeated:
            raise ValueError("it runs a layer more than once")
        gap = float((network.logprobs(PackedBatch(examples), UNPACKED) - expected).abs().max())
        if not gap < _TOLERANCE:
            raise ValueError(f"its log-probabilities differ from those of transformers by {gap:.1e}")
    except Exception as error:  # an architecture that we have never seen can fail in any way
        if memory.shortage(error):
            raise
        raise UserError(
            f"posttrain cannot run --model {source.name}, a {source.config.model_type} model ({error}). "
            "These families are known to work: "
            f"{', '.join(sorted(TESTED_FAMILIES | TESTED_VISION_FAMILIES))}."
        ) from error


@contextmanager
def _in_fp32_by_turns(model: Any) -> Iterator[None]:
    """Each matrix is in fp32 only while its module runs. The other weights stay in fp32 from here on."""
    saved = {
        module: [(each.parameter, each.parameter.data) for each in recognise.weights_of(module).values()]
        for module in recognise.decoder_of(model).modules()
    }

    def widen(module: Any, *_: object) -> None:
        for parameter, values in saved[module]:
            parameter.data = values.float()

    def restore(module: Any, *_: object) -> None:
        for parameter, values in saved[module]:
            parameter.data = values

    matrices = {parameter for pairs in saved.values() for parameter, _ in pairs}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor not in matrices:
            tensor.data = tensor.data.float()
    with ExitStack() as hooks:
        for module in saved:
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        yield


def _plain_logprobs(model: Any, prompt: Mapping[str, Any], response: list[int]) -> torch.Tensor:
    targets = torch.tensor([response])
    logits = model(**{**prompt, "input_ids": torch.cat([prompt["input_ids"], targets], dim=1)}).logits
    return logits[0, -len(response) - 1 : -1].log_softmax(1).gather(1, targets.T)[:, 0]


def _arbitrary_ids(vocabulary: int, count: int) -> list[int]:
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(count)).tolist()
