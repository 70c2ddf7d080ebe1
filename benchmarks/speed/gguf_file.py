"""Writes a Llama model's real weights as a GGUF file for llama.cpp. It holds no tokenizer: we feed ids."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from posttrain.core.errors import UserError


def write_gguf(model: Any, path: Path, quant: str, layers: int) -> None:
    """Keeps the first `layers` layers. The embedding and head stay at 8 bits, as ours do."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise UserError("The llama.cpp contenders need a Llama model with unscaled rotary positions.")
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for source, parameter in model.named_parameters():
        if source.startswith("model.layers.") and int(source.split(".")[2]) >= layers:
            continue
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        assert name, source
        weights = parameter.detach().float().numpy()
        if ".attn_q." in name or ".attn_k." in name:
            weights = _interleave_rotary_halves(weights, config.head_dim)
        kind = "F32" if weights.ndim == 1 else quant if name.startswith("blk.") else "Q8_0"
        stored = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(weights, stored), raw_dtype=stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def _interleave_rotary_halves(weights: np.ndarray, head_dim: int) -> np.ndarray:
    """transformers rotates channel i of a head with i + head_dim / 2; llama.cpp rotates neighbours."""
    return weights.reshape(-1, 2, head_dim // 2, *weights.shape[1:]).swapaxes(1, 2).reshape(weights.shape)
