"""Writes a model's folder so that `transformers` or `peft` loads it.

The config files are then widened with the older names that transformers 4 reads, as do many converters.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from posttrain.model.calibration import CALIBRATION, Calibration
from posttrain.model.lora import Adapters
from posttrain.model.source import quiet_transformers
from posttrain.model.tokenizer import Tokenizer

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


# transformers 4 has no class of the first name, and builds the second only from a SentencePiece file.
_NEEDS_GENERIC_CLASS = ("TokenizersBackend", "LlamaTokenizer")


def adopt_sampling(model: Any, run: Mapping[str, Any]) -> None:
    """Have `model` generate as the run with these settings sampled, with no penalty or cut of the base's.

    An `sft` run draws no samples, so it keeps the base's temperature and top-p. Stop strings are left out,
    as with them `generate` raises an error unless it is also passed the tokenizer.
    """
    base, own = model.generation_config, GenerationConfig()
    for name in _TOKEN_IDS:
        setattr(own, name, getattr(base, name, None))
    if "temperature" in run:
        own.do_sample, own.temperature, own.top_p = True, run["temperature"], run.get("top_p")
    elif base.do_sample:
        own.do_sample, own.temperature, own.top_p = True, base.temperature, base.top_p
    if own.do_sample:
        own.top_k = run.get("top_k") or 0  # left unset, transformers would take 50
    model.generation_config = own


def save_folder(
    model: Any,
    tokenizer: Tokenizer,
    folder: Path,
    adapters: Adapters | None = None,
    calibration: Calibration | None = None,
) -> None:
    """Saves the model and its tokenizer. With `adapters`, those are written in place of the weights."""
    # Generation settings are written apart, as transformers refuses to save some that it loads.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with quiet_transformers():
            (adapters.save if adapters else model.save_pretrained)(folder)
            tokenizer.save(folder)
    finally:
        model.generation_config = generation
    if not adapters:
        widen_config(folder, model.config)
    widen_tokenizer_config(folder, tokenizer.hf)
    generation.eos_token_id = sorted(tokenizer.stop_ids) or None
    generation.to_json_file(settings := folder / "generation_config.json")
    for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(settings, weights)
    if calibration:
        calibration.write(folder / CALIBRATION)
    else:  # One that is left from other weights would be taken for theirs.
        (folder / CALIBRATION).unlink(missing_ok=True)


def widen_config(folder: Path, config: Any) -> None:
    with _editing(folder / "config.json") as saved:
        _add_older_names(saved, config)


def widen_tokenizer_config(folder: Path, tokenizer: Any) -> None:
    with _editing(folder / "tokenizer_config.json") as saved:
        if isinstance(saved.get("extra_special_tokens"), list):  # transformers 5 reads either name
            saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
        if not (folder / "tokenizer.json").is_file() or "auto_map" in saved:
            return
        if saved.get("tokenizer_class") in _NEEDS_GENERIC_CLASS:
            saved["tokenizer_class"] = "PreTrainedTokenizerFast"
            # Otherwise transformers 4 adds token_type_ids, which `generate` refuses.
            saved.setdefault("model_input_names", list(tokenizer.model_input_names))
        # transformers 5 goes by tokenizer.json, but some classes of 4 overrule that with their own defaults.
        marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        saved["add_bos_token"] = marked != bare and marked[0] == tokenizer.bos_token_id
        saved["add_eos_token"] = marked != bare and marked[-1] == tokenizer.eos_token_id


def _add_older_names(saved: dict[str, Any], config: Any) -> None:
    """Adds names without which transformers 4 silently takes a default, such as a `rope_theta` of 10,000."""
    for name in config.sub_configs:
        if isinstance(saved.get(name), dict):
            _add_older_names(saved[name], getattr(config, name))
    if saved.get("dtype"):
        saved["torch_dtype"] = saved["dtype"]
    for alias, name in config.attribute_map.items():
        if "expert" in alias and name in saved:  # some families have renamed their number of experts
            saved[alias] = saved[name]
    if rope := saved.get("rope_parameters"):
        saved |= _older_rope(rope, config.model_type)


def _older_rope(rope: dict[str, Any], family: str) -> dict[str, Any]:
    scaling = dict(rope.get("full_attention") or rope)
    if "rope_theta" not in scaling:  # kinds of layer that transformers 4 does not have
        return {}
    older = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    if "full_attention" in rope:
        if family.startswith("gemma3"):
            older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        elif family != "olmo3":  # in any other, the older names would overrule those of each kind of layer
            return {}
    if family.startswith("gpt_neox"):
        older |= {
            "rotary_emb_base": older["rope_theta"],
            "rotary_pct": older.get("partial_rotary_factor", 1.0),
        }
    if scaling == {"rope_type": "default"}:
        return older | {"rope_scaling": None}
    if scaling.get("rope_type") == "longrope" and family == "phi3":  # it takes these three keys and no more
        scaling = {"type": "longrope"} | {name: scaling[name] for name in ("short_factor", "long_factor")}
    return older | {"rope_scaling": scaling}


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    saved = json.loads(path.read_bytes())
    yield saved
    path.write_text(json.dumps(saved, indent=2, sort_keys=True, ensure_ascii=False) + "\n", "utf-8")
