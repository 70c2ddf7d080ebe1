"""Finds a model. Its config and tokenizer are read at once, and its weights only when asked for."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from posttrain.core.errors import UserError
from posttrain.models.tokens import Tokens
from posttrain.runs import resolve_model

_ADAPTER_CONFIG = "adapter_config.json"


class ModelSource:
    def __init__(self, model: str | Path) -> None:
        """`model` is a Hub id, or a folder with a model, a run or a LoRA adapter."""
        self.name = str(model)
        location = resolve_model(model)
        folder = Path(location).expanduser()
        self.adapter = folder if (folder / _ADAPTER_CONFIG).is_file() else None
        self.location = str(folder) if folder.is_dir() else location
        with self._explaining():
            self.adapter_config = json.loads((folder / _ADAPTER_CONFIG).read_bytes()) if self.adapter else {}
            self.base = self.adapter_config["base_model_name_or_path"] if self.adapter else self.location
            _require_model_folder(self.base)
            self.config: Any = AutoConfig.from_pretrained(self.base, trust_remote_code=False)
        if self.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or self.config.is_encoder_decoder:
            raise UserError(
                f"--model {self.name} is a {self.config.model_type} model, not a causal language model."
            )
        if getattr(self.config, "quantization_config", None):
            raise UserError(
                f"--model {self.name} is already quantized. Name the model that it was made from."
            )

    @cached_property
    def tokens(self) -> Tokens:
        has_own = self.adapter and (self.adapter / "tokenizer_config.json").is_file()
        with self._explaining():
            tokenizer = AutoTokenizer.from_pretrained(
                self.location if has_own else self.base, trust_remote_code=False
            )
        if len(tokenizer) <= len(
            tokenizer.all_special_ids
        ):  # what transformers builds when the files are absent
            raise UserError(f"--model {self.name} has no tokenizer. Save one there with `save_pretrained`.")
        try:
            generation = GenerationConfig.from_pretrained(self.base)
        except (OSError, ValueError):
            generation = None
        stop_ids: set[int] = set()
        for holder in (generation, self.config, tokenizer):
            ids = getattr(holder, "eos_token_id", None)
            stop_ids.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
        return Tokens(
            tokenizer, frozenset(stop_ids), self.config.get_text_config().vocab_size, self._context()
        )

    def skeleton(self) -> Any:
        """The model with no memory behind its weights."""
        with self._explaining(), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=False)

    def load(self, *, as_saved: bool = False, merge_adapter: bool = True) -> Any:
        """The plain `transformers` model, in fp32 unless `as_saved`."""
        merge = self.adapter is not None and merge_adapter
        with self._explaining():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.base,
                dtype="auto" if as_saved and not merge else torch.float32,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
            if merge:
                from peft import PeftModel  # slow to import

                if not (Path(self.location) / "adapter_model.safetensors").is_file():
                    raise ValueError("it has no adapter_model.safetensors")
                model = PeftModel.from_pretrained(model, self.location).merge_and_unload().requires_grad_()
        return model

    def _context(self) -> int | None:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond this, every angle changes with the sequence's length
            return int(rope["original_max_position_embeddings"])
        return getattr(config, "max_position_embeddings", None)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with quiet_transformers():
                yield
        except (
            OSError,
            ValueError,
            KeyError,
            TypeError,
            RuntimeError,
            SafetensorError,
            StrictDataclassError,
        ) as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if not Path(self.location).exists():
                cause = (
                    f"there is no folder {self.location}{_nearest_folder(self.location)}, and no such model "
                    f"could be fetched from the Hub ({cause.rstrip('.')})"
                )
            advice = "Check its spelling. Name a Hub id, a run folder, or a folder with safetensors weights."
            raise UserError(f"Cannot load --model {self.name}: {cause.rstrip('.')}.\n{advice}") from error


def _nearest_folder(location: str) -> str:
    path = Path(location)
    siblings = [str(each) for each in path.parent.glob("*/")] if path.parent.is_dir() else []
    return "".join(
        f" (did you mean {name}?)" for name in difflib.get_close_matches(str(path), siblings, n=1, cutoff=0.8)
    )


def _require_model_folder(location: str) -> None:
    path = Path(location)
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"{location} has no config.json")
    if path.is_file():
        raise ValueError(f"{location} is a file")
    if not path.exists() and (location.startswith((".", "/", "~")) or location.count("/") > 1):
        raise ValueError("that is no Hub id")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bars would tear ours."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
