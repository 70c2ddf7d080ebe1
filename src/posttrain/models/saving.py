"""Writes a model's folder, as `transformers` or `peft` loads it."""

import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from posttrain.models.loading import quiet_transformers
from posttrain.models.lora import Adapters
from posttrain.models.tokens import Tokens


def save_folder(model: Any, tokens: Tokens, folder: Path, adapters: Adapters | None = None) -> None:
    """With `adapters`, they are written in place of the weights."""
    # Generation settings are written apart, as transformers refuses to save some that it loads.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with quiet_transformers():
            (adapters.save if adapters else model.save_pretrained)(folder)
            tokens.save(folder)
    finally:
        model.generation_config = generation
    generation.eos_token_id = sorted(tokens.stop_ids) or None
    generation.to_json_file(settings := folder / "generation_config.json")
    for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(settings, weights)
