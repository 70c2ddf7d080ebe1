"""A folder for plain `transformers`."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from posttrain.exporting.matrices import body_of, counted, head_of
from posttrain.models import Tokens
from posttrain.models.loading import quiet_transformers
from posttrain.quant import Scheme


def write_hf(model: Any, tokens: Tokens, scheme: Scheme, folder: Path) -> None:
    """Takes over `model`. A low-bit scheme's weights are written as the fp32 values that they stand for."""
    if scheme.weight_bits != 32:
        round_head(model, scheme)
        for matrix in counted(body_of(model, scheme)):
            matrix.round_in_place()
    save_folder(model, tokens, folder)


def round_head(model: Any, scheme: Scheme) -> None:
    """The policy rounds its head but looks tokens up unrounded, so a tied pair has to be parted."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    head_of(model, scheme).round_in_place()


def save_folder(model: Any, tokens: Tokens, folder: Path) -> None:
    # Generation settings are written apart, as transformers refuses to save some that it loads.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    generation.eos_token_id = sorted(tokens.stop_ids) or None  # a LoRA run's own are not in its base's
    with quiet_transformers():
        model.save_pretrained(folder)
        tokens.save(folder)
    generation.to_json_file(folder / "generation_config.json")
    for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(folder / "config.json", weights)
