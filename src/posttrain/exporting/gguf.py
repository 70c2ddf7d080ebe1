"""A model's architecture, as llama.cpp reads it from a GGUF file.

A GGUF file whose Q8_0 and Q4_0 blocks hold our own levels and scales.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from posttrain.exporting.gguf_vocabulary import Vocabulary
from posttrain.exporting.matrices import (
    LowBit,
    Unsupported,
    body_of,
    head_of,
    require_family,
    require_whole_groups,
    with_progress,
)
from posttrain.quant import Scheme, Weight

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


_KINDS = {8: Kind.Q8_0, 4: Kind.Q4_0}
_FILE_TYPES = {8: gguf.LlamaFileType.MOSTLY_Q8_0, 4: gguf.LlamaFileType.MOSTLY_Q4_0}
_EMBEDDING = "model.embed_tokens.weight"


def write_gguf(
    model: Any, vocabulary: Vocabulary | None, scheme: Scheme, path: Path, *, round_embedding: bool = False
) -> None:
    """`model` has passed `check`. With no `vocabulary`, llama.cpp takes only token ids."""
    architecture = ARCHITECTURES[model.config.model_type]
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[scheme.weight_bits])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        describe(writer, model)
        _describe_sampling(writer, model.generation_config)
        if vocabulary:
            vocabulary.describe(writer)
        else:
            writer.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(architecture, len(model.base_model.layers))
        for name, (rows, kind) in _tensors(model, scheme, round_embedding).items():
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert theirs, name
            rows = in_rotary_order(model.config, name, rows).contiguous()
            writer.add_tensor(theirs, rows.view(torch.uint8).numpy(), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _describe_sampling(writer: gguf.GGUFWriter, generation: Any) -> None:
    """llama.cpp takes these as its defaults. Its own would cut at a top-k, a top-p and a min-p."""
    if generation.do_sample:
        writer.add_sampling_temp(generation.temperature or 1.0)
        writer.add_sampling_top_p(generation.top_p or 1.0)
        writer.add_sampling_top_k(generation.top_k or 0)
        writer.add_sampling_min_p(generation.min_p or 0.0)


def _tensors(model: Any, scheme: Scheme, round_embedding: bool) -> dict[str, tuple[Tensor, Kind]]:
    embedding, head = model.get_parameter(_EMBEDDING), head_of(model, scheme)
    matrices = body_of(model, scheme)
    if round_embedding:
        matrices.append(LowBit(_EMBEDDING, Weight(embedding), scheme.head_bits))
    if not (round_embedding and head.weight.parameter is embedding):  # else llama.cpp reads one for both
        matrices.append(head)
    rounded = {each.name: (_blocks(each), _KINDS[each.bits]) for each in with_progress(matrices)}
    rest = {name: _unrounded(each.detach()) for name, each in model.named_parameters() if name not in rounded}
    return rest | rounded


def _blocks(matrix: LowBit) -> Tensor:
    """A block is a scale and its levels. In Q4_0, byte i holds level i + 16 above level i, each plus 8."""
    levels, scales = matrix.levels()
    if matrix.bits == 4:
        low, high = (levels + 8).view(torch.uint8).chunk(2, dim=2)
        levels = low | high << 4
    return torch.cat([scales.view(torch.uint8), levels.view(torch.uint8)], dim=2).flatten(1)


def _unrounded(values: Tensor) -> tuple[Tensor, Kind]:
    """An embedding that training left alone still fits the 16 bits that it came in."""
    if values.dim() > 1:
        for dtype, kind in ((torch.bfloat16, Kind.BF16), (torch.float16, Kind.F16)):
            if torch.equal((small := values.to(dtype)).float(), values.float()):
                return small, kind
    return values.float(), Kind.F32
