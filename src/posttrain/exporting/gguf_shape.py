"""A model's architecture, as llama.cpp reads it from a GGUF file."""

from typing import Any

import gguf
import torch
from torch import Tensor

from posttrain.exporting.support import Unsupported, require_family, require_whole_groups
from posttrain.quant import Scheme

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


def check(skeleton: Any, scheme: Scheme) -> list[str]:
    """Raise `Unsupported`, or return what a user must know."""
    config = skeleton.config
    require_family(config, ARCHITECTURES)
    require_whole_groups(skeleton, scheme)
    family, rotary = config.model_type, config.rope_parameters["rope_type"]
    if config.hidden_act not in ("silu", "swish"):
        raise Unsupported(f"its activation is {config.hidden_act}, and llama.cpp would run SiLU")
    if rotary not in ("default", "linear") and not (rotary == "llama3" and _is_llama(config)):
        raise Unsupported(f"posttrain does not write {rotary} rotary scaling for {family}")
    if family == "qwen2" and _head_width(config) * config.num_attention_heads != config.hidden_size:
        raise Unsupported("llama.cpp needs the heads of a qwen2 model to add up to its hidden size")
    if family == "qwen3" and config.attention_bias:
        raise Unsupported("llama.cpp has no attention biases for qwen3")
    if (context := _context(config)) < config.max_position_embeddings:
        return [f"llama.cpp has no sliding window for {family}, so the context is cut to {context:,} tokens."]
    return []


def describe(writer: gguf.GGUFWriter, model: Any) -> None:
    config = model.config
    writer.add_block_count(len(model.base_model.layers))
    writer.add_context_length(_context(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    rotary = config.rope_parameters
    writer.add_rope_freq_base(rotary["rope_theta"])
    if rotary["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rotary["factor"])
    if rotary["rope_type"] == "llama3":  # llama.cpp divides each unscaled frequency by one of these
        scaled = model.base_model.rotary_emb.inv_freq
        unscaled = rotary["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (unscaled / scaled).float().numpy())


def in_rotary_order(config: Any, name: str, rows: Tensor) -> Tensor:
    """transformers turns a head's channel i with i + width / 2, and llama.cpp's Llama turns neighbours."""
    if not _is_llama(config) or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return rows
    return rows.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)


def _is_llama(config: Any) -> bool:
    return ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _context(config: Any) -> int:
    """Up to its window, sliding attention is full attention."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    return min(config.max_position_embeddings, window or config.max_position_embeddings)
