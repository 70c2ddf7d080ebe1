"""Writes a GGUF file as llama.cpp reads it: the architecture, the tokenizer, and our own integer weights."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.exporting.destination import is_replaceable, signed
from posttrain.exporting.formats import Unsupported, Writer
from posttrain.exporting.matrices import (
    LowBit,
    adapters_of,
    body_of,
    head_of,
    require_family,
    require_whole_groups,
    side_adapters,
    with_progress,
)
from posttrain.exporting.ollama import Modelfile, is_quotable
from posttrain.model import ModelSource, Tokenizer
from posttrain.quant import LowRank, Scheme, Weight
from posttrain.runs import trained_settings
from posttrain.runs.prompting import prompting_of

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoehybrid": gguf.MODEL_ARCH.GRANITE,
}
_KINDS = {8: Kind.Q8_0, 4: Kind.Q4_0}
_FILE_TYPES = {
    8: gguf.LlamaFileType.MOSTLY_Q8_0,
    4: gguf.LlamaFileType.MOSTLY_Q4_0,
    32: gguf.LlamaFileType.ALL_F32,
}
_EMBEDDING = "model.embed_tokens.weight"


def prepare(source: ModelSource, scheme: Scheme, out: Path, round_embedding: bool) -> Writer:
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
    config = skeleton.config
    require_family(config, ARCHITECTURES)
    if config.model_type == "granitemoehybrid":
        _require_plain_granite(skeleton)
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


def _require_plain_granite(skeleton: Any) -> None:
    """With only attention layers and no experts, the hybrid is the older Granite under other names."""
    if any(layer.self_attn is None for layer in skeleton.base_model.layers):
        raise Unsupported("it has Mamba layers, and posttrain writes only attention layers")
    if skeleton.config.num_local_experts:
        raise Unsupported("it is a mixture of experts, and posttrain writes only dense models")
    if skeleton.config.position_embedding_type != "rope":
        raise Unsupported("it has no rotary positions, and posttrain writes only models that do")


def _describe_architecture(writer: gguf.GGUFWriter, model: Any) -> None:
    config = model.config
    writer.add_block_count(len(model.base_model.layers))
    writer.add_context_length(_context(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "shared_intermediate_size", config.intermediate_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.GRANITE:
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)

    rotary = config.rope_parameters
    writer.add_rope_freq_base(rotary["rope_theta"])
    if rotary["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rotary["factor"])
    if rotary["rope_type"] == "llama3":  # llama.cpp divides each unscaled frequency by one of these
        scaled = model.base_model.rotary_emb.inv_freq
        unscaled = rotary["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (unscaled / scaled).float().numpy())


def _in_rotary_order(config: Any, name: str, rows: Tensor) -> Tensor:
    """transformers turns a head's channel i with i + width / 2, and llama.cpp may turn neighbours."""
    if not _is_llama(config) or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return rows
    return rows.unflatten(0, (-1, 2, _head_width(config) // 2)).transpose(1, 2).flatten(0, 2)


def _is_llama(config: Any) -> bool:
    """llama.cpp runs Granite as a Llama with four multipliers."""
    return ARCHITECTURES[config.model_type] in (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE)


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _context(config: Any) -> int:
    """Up to its window, sliding attention is full attention."""
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides else None
    return min(config.max_position_embeddings, window or config.max_position_embeddings)


def write_gguf(
    model: Any, vocabulary: "Vocabulary | None", scheme: Scheme, path: Path, *, round_embedding: bool = False
) -> None:
    """`model` has passed `check`. With no `vocabulary`, llama.cpp takes only token ids."""
    architecture = ARCHITECTURES[model.config.model_type]
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])) as writer:
        writer.add_name(path.stem)
        writer.add_file_type(_FILE_TYPES[scheme.weight_bits])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe_architecture(writer, model)
        _describe_sampling(writer, model.generation_config)
        if vocabulary:
            vocabulary.describe(writer)
        else:
            writer.add_tokenizer_model("none")
        _write_tensors(writer, model, {"": _tensors(model, scheme, round_embedding)})


def _write_adapter(model: Any, adapters: dict[str, LowRank], path: Path) -> None:
    with closing(
        gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type]])
    ) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        first = next(iter(adapters.values()))
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, first.scale * first.a.shape[1])
        up = dict(_as_llama({name: (each.b.detach()[0], Kind.F32) for name, each in adapters.items()}))
        # Where one matrix becomes two, each takes half of B's rows and all of A.
        stacked = {
            name: each.a.detach()[0].repeat(2 if "input_linear" in name else 1, 1)
            for name, each in adapters.items()
        }
        down = dict(_as_llama({name: (each, Kind.F32) for name, each in stacked.items()}))
        _write_tensors(writer, model, {".lora_a": down, ".lora_b": up})


def _write_tensors(
    writer: gguf.GGUFWriter, model: Any, by_suffix: dict[str, dict[str, tuple[Tensor, Kind]]]
) -> None:
    names = gguf.get_tensor_name_map(ARCHITECTURES[model.config.model_type], len(model.base_model.layers))
    for suffix, tensors in by_suffix.items():
        for name, (rows, kind) in tensors.items():
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert theirs, name
            rows = rows if suffix == ".lora_a" else _in_rotary_order(model.config, name, rows)
            writer.add_tensor(theirs + suffix, rows.contiguous().view(torch.uint8).numpy(), raw_dtype=kind)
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
    rounded = {
        each.name: (_blocks(each), _KINDS[each.bits]) for each in with_progress(matrices) if each.bits != 32
    }
    rest = {name: _unrounded(each.detach()) for name, each in model.named_parameters() if name not in rounded}
    return dict(_as_llama(rest | rounded))


def _as_llama(tensors: dict[str, tuple[Tensor, Kind]]) -> Iterator[tuple[str, tuple[Tensor, Kind]]]:
    """Granite 4 stacks the gate's rows on the up projection's. Blocks lie within rows, so none is cut."""
    for name, (rows, kind) in tensors.items():
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate", "up"), rows.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), (half, kind)
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), (rows, kind)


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


_SPACE = "▁"
# The plain template that `sft` saves opens with this. It calls `dict`, for which llama.cpp would refuse the
# whole file, and it is not needed there, as llama.cpp joins a message's parts itself.
_FLATTENS_PARTS = re.compile(r"(?s)\{%- set flat = namespace.*?\{%- set messages = flat\.messages -%\}\n")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text by a name, which also says whether a word that is a token skips
# the merges. They are matched by what they do, so that a fine-tuned or extended tokenizer is recognised too.
_SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"), "bytes"), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), False): "dbrx",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "bytes"), True): "llama-bpe",
    ((_CASED_WORDS, "bytes"), True): "tekken",
}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Raises `Unsupported` if llama.cpp would split text in another way."""
        self._tokens, self._tokenizer = tokenizer, tokenizer.hf
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise Unsupported("its tokenizer has no tokenizer.json")
        stored = json.loads(backend.to_str())
        self._model = stored["model"]
        if self._model["type"] != "BPE":
            raise Unsupported(f"its tokenizer is {self._model['type']}, and posttrain writes only BPE ones")
        normalizers = [*map(_meaning, _steps(stored["normalizer"], "normalizers"))]
        splitters = [*map(_meaning, _steps(stored["pre_tokenizer"], "pretokenizers"))]
        steps = tuple(step for step in (*normalizers, *splitters) if step != "NFC")
        self._composes, self._leading_space = "NFC" in normalizers, "leading space" in steps
        self._splitter = _SPLITTERS.get((steps, self._model["ignore_merges"]))
        is_sentencepiece = self._model["byte_fallback"] and {*steps} <= {"leading space", "spaces"} and steps
        if not self._splitter and not is_sentencepiece:
            raise Unsupported("its tokenizer splits text in a way that posttrain cannot name to llama.cpp")
        self._ends = sorted(
            filter(tokenizer.knows, tokenizer.stop_ids),
            key=lambda each: (each != self._tokenizer.eos_token_id, each),
        )

    def notes(self) -> list[str]:
        notes = []
        if self._composes:
            notes.append("llama.cpp does not normalise Unicode as this tokenizer does. Give it text in NFC.")
        if self._leading_space:
            notes.append(
                "llama.cpp adds a space at the start of a text and after each special token, even where this "
                "tokenizer would not. Send token ids where that matters."
            )
        if not self._ends:
            notes.append("The model names no end token, so llama.cpp will assume one.")
        if extra := self._ends[3:]:
            notes.append(f"GGUF names three end tokens. Stop at these ids yourself: {extra}.")
        if (beyond := len(self._tokenizer) - self._tokens.vocabulary) > 0:
            notes.append(f"The tokenizer's last {beyond:,} tokens are left out, as the model lacks them.")
        return notes

    def describe(self, writer: gguf.GGUFWriter) -> None:
        pieces, kinds = zip(*self._pieces(), strict=True)
        writer.add_token_list(pieces)
        writer.add_token_types(kinds)
        merges = self._model["merges"]
        if self._splitter:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            # llama.cpp insists on a merge. No byte is spelled as this one is, so it never applies.
            writer.add_token_merges([" ".join(pair) for pair in merges or [(_SPACE, _SPACE)]])
        else:
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(piece, len(merges))) for piece in pieces])
            writer.add_add_space_prefix(self._leading_space)
        self._describe_special_tokens(writer)
        if isinstance(template := self._tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        elif template:
            template = _FLATTENS_PARTS.sub("", template)
        if template:
            writer.add_chat_template(template)

    def _describe_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        ends = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in (
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(ends, self._ends, strict=False),
        ):
            if token is not None and self._tokens.knows(token):
                add(token)
        writer.add_add_bos_token(bool(self._tokens.start_ids))
        writer.add_add_eos_token(tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id])

    def _pieces(self) -> list[tuple[str, TokenType]]:
        """Returns one for each row of the embedding, which may have more than the tokenizer uses."""
        known = {token: (piece, TokenType.NORMAL) for piece, token in self._model["vocab"].items()}
        for token, (piece, _) in known.items():
            if not self._splitter and re.fullmatch("<0x[0-9A-F]{2}>", piece):
                known[token] = piece, TokenType.BYTE
        for token, added in self._tokenizer.added_tokens_decoder.items():
            known[token] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        return [known.get(at, (f"[PAD{at}]", TokenType.UNUSED)) for at in range(self._tokens.vocabulary)]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return [step for each in stage[key] for step in _steps(each, key)] if key in stage else [stage]


def _meaning(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern  # It drops what the pattern misses, and those in `_SPLITTERS` miss nothing.
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return "spaces" if step["prepend_scheme"] == "never" else "leading space"
        case {"type": "Prepend", "prepend": "▁"}:
            return "leading space"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "spaces"
    return str(step["type"])
