"""Writes a GGUF file as llama.cpp reads it: the architecture, the tokenizer, and our own integer weights."""

import functools
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.exporting.destination import is_replaceable, signed
from posttrain.exporting.formats import Unsupported, Writer
from posttrain.exporting.gguf_families import Family, family_of
from posttrain.exporting.gguf_vocabulary import Vocabulary
from posttrain.exporting.matrices import (
    LowBit,
    adapters_of,
    body_of,
    head_of,
    require_whole_groups,
    side_adapters,
    with_progress,
)
from posttrain.exporting.ollama import Modelfile, is_quotable
from posttrain.model import ModelSource, patch
from posttrain.quant import LowRank, Scheme, Weight
from posttrain.runs import trained_settings
from posttrain.runs.prompting import prompting_of

_KINDS = {8: Kind.Q8_0, 4: Kind.Q4_0}
_FILE_TYPES = {
    8: gguf.LlamaFileType.MOSTLY_Q8_0,
    4: gguf.LlamaFileType.MOSTLY_Q4_0,
    32: gguf.LlamaFileType.ALL_F32,
}
_name_map = functools.cache(gguf.get_tensor_name_map)


def prepare(source: ModelSource, scheme: Scheme, out: Path, round_embedding: bool) -> Writer:
    source.prefer_text("a GGUF file holds no vision tower")
    if source.sees:
        raise Unsupported(f"it is a {source.config.model_type} model, and posttrain writes no vision tower")
    notes, vocabulary = check(source.skeleton(), scheme), Vocabulary(source.tokenizer)
    notes += vocabulary.notes()
    if round_embedding:
        notes.append("The embedding is rounded to Q8_0, which it was not in training.")
    beside, modelfile = out.with_name(f"{out.name}.Modelfile"), None
    if not is_replaceable(beside):
        notes.append(
            f"No Modelfile for Ollama was written, as {beside.name} is your own. Move it to get one."
        )
    elif not is_quotable(out.name):
        notes.append("No Modelfile for Ollama was written, as one cannot hold this file's name.")
    else:
        modelfile = Modelfile(source.tokenizer, prompting_of(source.name), trained_settings(source.name))
        notes += modelfile.notes

    adapter = out.with_suffix(".lora.gguf") if side_adapters(source, scheme) else None
    if adapter:
        if adapter.exists():
            raise UserError(f"{adapter} already exists. Delete it, or use another --out.")
        notes.append(f"{out.name} is the base alone. Give llama.cpp --lora {adapter.name} too.")

    def write(model: Any, path: Path) -> None:
        write_gguf(model, vocabulary, scheme, path, round_embedding=round_embedding)
        if adapter:
            _write_adapter(model, adapters_of(source, model, scheme), path.with_name(adapter.name))
        if modelfile:
            text = modelfile.text(out.name, model.generation_config, adapter.name if adapter else None)
            path.with_name(beside.name).write_bytes(signed(text))

    kind = _KINDS[scheme.weight_bits].name
    return Writer(kind, notes, write, str(beside) if modelfile else None, str(adapter) if adapter else None)


def check(skeleton: Any, scheme: Scheme) -> list[str]:
    """Raises `Unsupported`, or returns what a user must know."""
    family, notes = family_of(skeleton), []
    for fault in family.faults():
        raise Unsupported(fault)
    require_whole_groups(skeleton, scheme)
    name = family.config.model_type
    if family.context < family.trained_context:
        notes.append(
            f"llama.cpp has no sliding window for {name}, so the context is cut to {family.context:,} tokens."
        )
    if not family.has_own_head:
        notes.append(
            f"For {name}, llama.cpp takes the embedding as the head, which training rounded to 8 bits."
        )
    if family.config is not skeleton.config:
        notes.append("The file holds the language model alone, so it takes no images.")
    return notes


def write_gguf(
    model: Any, vocabulary: Vocabulary | None, scheme: Scheme, path: Path, *, round_embedding: bool = False
) -> None:
    """`model` has passed `check`. With no `vocabulary`, llama.cpp takes only token ids."""
    family = family_of(model)
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.architecture])) as writer:
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[scheme.weight_bits])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        family.describe(writer)
        _describe_sampling(writer, model.generation_config)
        if vocabulary:
            vocabulary.describe(writer)
        else:
            writer.add_tokenizer_model("none")
        tensors = [
            (_their_name(family, part), rows, kind)
            for name, (values, kind) in _tensors(model, family, scheme, round_embedding).items()
            for part, rows in family.rows(name, family.columns(name, values))
        ]
        _write_tensors(writer, tensors)


def _write_adapter(model: Any, adapters: dict[str, LowRank], path: Path) -> None:
    family, tensors = family_of(model), []
    for name, adapter in adapters.items():
        down, up = (each.detach().squeeze(0) for each in (adapter.a, adapter.b))
        # Where one matrix becomes two, each takes half of B's rows and all of A.
        for part, rows in family.rows(name, up):
            theirs = _their_name(family, part)
            tensors += [(f"{theirs}.lora_a", family.columns(name, down), Kind.F32)]
            tensors += [(f"{theirs}.lora_b", rows, Kind.F32)]
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[family.architecture])) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.scale * adapter.a.shape[1])
        _write_tensors(writer, tensors)


def _their_name(family: Family, name: str) -> str:
    names = _name_map(family.architecture, len(family.decoder.layers))
    own = name.replace(".language_model.", ".")
    theirs = name if name.startswith("blk.") else names.get_name(own, try_suffixes=(".weight", ".bias"))
    assert theirs, name
    return theirs


def _write_tensors(writer: gguf.GGUFWriter, tensors: list[tuple[str, Tensor, Kind]]) -> None:
    for name, rows, kind in tensors:
        writer.add_tensor(name, rows.contiguous().view(torch.uint8).numpy(), raw_dtype=kind)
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


def _tensors(
    model: Any, family: Family, scheme: Scheme, round_embedding: bool
) -> dict[str, tuple[Tensor, Kind]]:
    table, head, matrices = model.get_input_embeddings(), head_of(model, scheme), body_of(model, scheme)
    if round_embedding:
        matrices.append(
            LowBit(f"{patch.name_of(model, table)}.weight", Weight(table.weight), scheme.head_bits)
        )
    if family.has_own_head and not (round_embedding and head.weight.parameter is table.weight):
        matrices.append(head)  # Otherwise llama.cpp reads one tensor for both.
    rounded = {
        each.name: (_blocks(each), _KINDS[each.bits]) for each in with_progress(matrices) if each.bits != 32
    }
    inside, large = (f"{patch.name_of(model, family.decoder)}.", head.name), {each.name for each in matrices}
    rest = {
        name: _unrounded(family.values(name, each.detach()), name in large or "embed_tokens" in name)
        for name, each in model.named_parameters()
        if name.startswith(inside) and name not in rounded
    }
    return rest | rounded


def _blocks(matrix: LowBit) -> Tensor:
    """A block is a scale and its levels. In Q4_0, byte i holds level i + 16 above level i, each plus 8."""
    by_expert = []
    for expert in range(matrix.weight.shape[0]):
        levels, scales = matrix.levels(expert)
        if matrix.bits == 4:
            low, high = (levels + 8).view(torch.uint8).chunk(2, dim=2)
            levels = low | high << 4
        by_expert.append(torch.cat([scales.view(torch.uint8), levels.view(torch.uint8)], dim=2).flatten(1))
    return torch.stack(by_expert) if matrix.weight.parameter.dim() == 3 else by_expert[0]


def _unrounded(values: Tensor, is_large: bool) -> tuple[Tensor, Kind]:
    """An embedding that training left alone still fits the 16 bits that it came in."""
    if is_large:
        for dtype, kind in ((torch.bfloat16, Kind.BF16), (torch.float16, Kind.F16)):
            if torch.equal((small := values.to(dtype)).float(), values.float()):
                return small, kind
    is_convolution = values.dim() == 3 and not is_large
    return (values[:, 0] if is_convolution else values).float(), Kind.F32
