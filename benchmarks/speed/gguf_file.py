"""A model's real weights as GGUF files for llama.cpp. They hold no tokenizer: we feed ids."""

from collections.abc import Mapping
from pathlib import Path

from posttrain.core import durable
from posttrain.core.errors import UserError
from posttrain.exporting import gguf
from posttrain.exporting.formats import Unsupported
from posttrain.exporting.gguf import write_gguf
from posttrain.model import ModelSource
from posttrain.quant import SCHEMES

_SCHEMES = {"Q8_0": SCHEMES["w8a8"], "Q4_0": SCHEMES["w4a8"]}


def write_files(name: str, quant: str, layers: Mapping[Path, int | None]) -> None:
    """Each file keeps that many layers, or all. The embedding is 8-bit, as in llama.cpp's usual files."""
    model = ModelSource(name).load(as_saved=True)
    try:
        gguf.check(model, _SCHEMES[quant])
    except Unsupported as reason:
        raise UserError(f"The llama.cpp contenders cannot run {name}: {reason}.") from None
    every_layer = model.base_model.layers
    for path, count in layers.items():
        model.base_model.layers = every_layer[:count]
        with durable.replacing_file(path) as unfinished:
            write_gguf(model, None, _SCHEMES[quant], unfinished, round_embedding=True)
