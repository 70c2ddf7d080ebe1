"""A GGUF file whose Q8_0 and Q4_0 blocks hold our own levels and scales."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from posttrain.exporting import gguf_shape
from posttrain.exporting.gguf_vocabulary import Vocabulary
from posttrain.exporting.matrices import LowBit, body_of, head_of, with_progress
from posttrain.quant import Scheme, Weight

_KINDS = {8: Kind.Q8_0, 4: Kind.Q4_0}
_FILE_TYPES = {8: gguf.LlamaFileType.MOSTLY_Q8_0, 4: gguf.LlamaFileType.MOSTLY_Q4_0}
_EMBEDDING = "model.embed_tokens.weight"


def write_gguf(
    model: Any, vocabulary: Vocabulary | None, scheme: Scheme, path: Path, *, round_embedding: bool = False
) -> None:
    """`model` has passed `gguf_shape.check`. With no `vocabulary`, llama.cpp takes only token ids."""
    architecture = gguf_shape.ARCHITECTURES[model.config.model_type]
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[scheme.weight_bits])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        gguf_shape.describe(writer, model)
        _describe_sampling(writer, model.generation_config)
        if vocabulary:
            vocabulary.describe(writer)
        else:
            writer.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(architecture, len(model.base_model.layers))
        for name, (rows, kind) in _tensors(model, scheme, round_embedding).items():
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert theirs, name
            rows = gguf_shape.in_rotary_order(model.config, name, rows).contiguous()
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
