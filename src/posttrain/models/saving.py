"""Writes a model's folder, as `transformers` or `peft` loads it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from posttrain.models import portable
from posttrain.models.loading import quiet_transformers
from posttrain.models.lora import Adapters
from posttrain.models.tokens import Tokens

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def adopt_sampling(model: Any, run: Mapping[str, Any]) -> None:
    """Have `model` generate as the run with these settings sampled, with no penalty or cut of the base's.

    An `sft` run draws no samples, so it keeps the base's temperature and top-p.
    """
    base, own = model.generation_config, GenerationConfig()
    for name in _TOKEN_IDS:
        setattr(own, name, getattr(base, name, None))
    if "temperature" in run:
        own.do_sample, own.temperature, own.top_p = True, run["temperature"], run.get("top_p")
        own.stop_strings = list(run.get("stop") or ()) or None
    elif base.do_sample:
        own.do_sample, own.temperature, own.top_p = True, base.temperature, base.top_p
    if own.do_sample:
        own.top_k = run.get("top_k") or 0  # left unset, transformers would take 50
    model.generation_config = own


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
    if not adapters:
        portable.widen_config(folder, model.config)
    portable.widen_tokenizer_config(folder, tokens.tokenizer)
    generation.eos_token_id = sorted(tokens.stop_ids) or None
    generation.to_json_file(settings := folder / "generation_config.json")
    for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(settings, weights)
