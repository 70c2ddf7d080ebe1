"""The table of formats. Each checks a model before its weights are read, and then gives its writer.

Which scheme an export holds, and whether its format can.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from posttrain.core.errors import UserError
from posttrain.exporting import folders, gguf
from posttrain.exporting.folders import write_hf
from posttrain.exporting.gguf import write_gguf
from posttrain.exporting.gguf_vocabulary import Vocabulary
from posttrain.exporting.matrices import Unsupported
from posttrain.exporting.settings import ExportSettings
from posttrain.model import ModelSource
from posttrain.quant import Scheme


class Writer(NamedTuple):
    weights: str
    notes: list[str]
    write: Callable[[Any, Path], None]
    """Takes the fp32 model, and where to put it."""


def writer_for(settings: ExportSettings, source: ModelSource, scheme: Scheme) -> Writer:
    prepare = {"hf": _hf, "gguf": _gguf, "compressed-tensors": _compressed}[settings.format]
    try:
        return prepare(settings, source, scheme)
    except Unsupported as reason:
        raise UserError(
            f"--format {settings.format} cannot hold {source.name}: {reason}. Use --format hf."
        ) from None


def _hf(settings: ExportSettings, source: ModelSource, scheme: Scheme) -> Writer:
    tokens = source.tokenizer
    weights = "dequantized" if scheme.weight_bits != 32 else "merged" if source.adapter else "master"
    return Writer(weights, [], lambda model, out: write_hf(model, tokens, scheme, out))


def _gguf(settings: ExportSettings, source: ModelSource, scheme: Scheme) -> Writer:
    notes = gguf.check(source.skeleton(), scheme)
    vocabulary, rounded = Vocabulary(source.tokenizer), settings.round_embedding
    notes += vocabulary.notes()
    if rounded:
        notes.append("The embedding is rounded to Q8_0, which it was not in training.")
    return Writer(
        f"Q{scheme.weight_bits}_0",
        notes,
        lambda model, out: write_gguf(model, vocabulary, scheme, out, round_embedding=rounded),
    )


def _compressed(settings: ExportSettings, source: ModelSource, scheme: Scheme) -> Writer:
    notes, tokens = folders.check(source.skeleton(), scheme), source.tokenizer
    return Writer(
        f"W{scheme.weight_bits}A16",
        notes,
        lambda model, out: folders.write_compressed(model, tokens, scheme, out),
    )
