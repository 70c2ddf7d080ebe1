"""Adds to a saved folder what transformers 4 needs, as do the converters that read its names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# transformers 4 has no class of the first name, and builds the second only from a SentencePiece file.
_NEEDS_GENERIC_CLASS = ("TokenizersBackend", "LlamaTokenizer")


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
    """Without them, transformers 4 takes its defaults in silence, such as a `rope_theta` of 10,000."""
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
