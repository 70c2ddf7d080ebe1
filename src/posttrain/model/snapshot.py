"""Turns a model that the caller has loaded into files, so that it is read and fingerprinted as any other is.

Our kernels are patched into the model that they run, so the caller's own could not be used without changing
it. A model that still equals the files it was loaded from is read from those, and its weights are not copied.
"""

import copy
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from posttrain.core.errors import UserError
from posttrain.model import fingerprints
from posttrain.model.grids import GRID_FAMILIES
from posttrain.model.vision import TEXT_ONLY_FAMILIES

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_MERGE_TOLERANCE = 1e-2


class Snapshot:
    """Its temporary folder lasts for as long as it does."""

    base: str
    """Where the weights and the config are."""
    location: str
    """Where the tokenizer and the generation settings are."""
    digest: str | None = None
    """Identifies the model in place of its files, where they may be spelt differently from time to time."""

    def __init__(self, model: Any, tokenizer: Any, trusted: bool) -> None:
        model = _unwrapped(model)
        name = str(model.name_or_path)
        if name and Path(name).is_dir():
            name = str(Path(name).resolve())
        _require_usable(model)
        tokens = _tokenizer_for(model, name if tokenizer is None else tokenizer, trusted)
        model = _merged(model)
        _require_as_configured(model, trusted)

        self._scratch = Path(tempfile.mkdtemp(prefix="posttrain-"))
        weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        folder = self._scratch / "model"
        _save_tokenizer(tokens, folder)
        self.base = self.location = str(folder)
        origin = _load_if_equal(name, model, trusted)
        self.has_weights = origin is None
        """Whether the weights were written out, to a folder that will not last."""
        if origin is None:
            _save_weights(model, folder)
        else:
            self.base = name
            has_same_tokens = tokenizer is None or self._is_tokenizer_of(origin, folder, trusted)
            if has_same_tokens and _essence(origin.generation_config) == _essence(model.generation_config):
                self.location = name
        # `save_pretrained` refuses some generation settings that `from_pretrained` loads.
        model.generation_config.to_json_file(folder / "generation_config.json")

    def _is_tokenizer_of(self, origin: Any, saved: Path, trusted: bool) -> bool:
        """Saving respells a tokenizer's files, so the origin's is saved too before they are compared."""
        try:
            tokens = _tokenizer_for(origin, origin.name_or_path, trusted)
        except UserError:
            return False
        _save_tokenizer(tokens, other := self._scratch / "origin")
        return fingerprints.of_tokens(str(other), ()) == fingerprints.of_tokens(str(saved), ())


def _unwrapped(model: Any) -> Any:
    """Returns the `transformers` model inside those of `torch.compile`, data parallelism and `peft`."""
    if isinstance(model, PreTrainedModel):
        return model
    if isinstance(model, _WRAPPERS):
        return _unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return _unwrapped(model._orig_mod)
    if hasattr(model, "active_peft_config"):
        config = model.active_peft_config
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise UserError(f"`model` has a {type(config).__name__} adapter, which no weights can stand for.")
        return _unwrapped(model.get_base_model())
    raise UserError(
        f"`model` is of type {type(model).__name__}. Give a `transformers` or `peft` model, a Hub id, or a "
        "folder."
    )


def _require_usable(model: Any) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise UserError(
            f"`model` is a {type(model).__name__}, not a causal language model. "
            f"Load it with {_auto_class(model).__name__}."
        )
    quantized = (
        "`model` is already quantized. Load it without quantization, and choose the bits with `quant`."
    )
    if getattr(model.config, "quantization_config", None):
        raise UserError(quantized)
    for name, parameter in model.named_parameters():
        if parameter.dtype not in _FLOATS:
            raise UserError(quantized)
        if parameter.is_meta or type(parameter.detach()) is not torch.Tensor or not parameter.numel():
            raise UserError(
                f"`model` does not hold {name} as a plain tensor: it is offloaded, sharded, quantized or on "
                "the meta device. Load the whole model into memory, or give its name."
            )


def _require_as_configured(model: Any, trusted: bool) -> None:
    """A model is rebuilt from its config, so a layer that was added, removed or swapped would be lost."""
    if not trusted and type(model).__module__.startswith("transformers_modules."):
        raise UserError("`model` has Python code of its own, which runs only with trust_remote_code=True.")
    with torch.device("meta"):
        built = _auto_class(model).from_config(copy.deepcopy(model.config), trust_remote_code=trusted)
    found, expected = _structure(model), _structure(built)
    for name in found | expected:
        if found.get(name) != expected.get(name):
            raise UserError(
                f"`model` is not what its config describes: {name} is {found.get(name, 'absent')}, and "
                f"should be {expected.get(name, 'absent')}. Its weights may be edited, but its layers must "
                "agree with its config, and cannot be quantized."
            )


def _structure(model: Any) -> dict[str, object]:
    kinds = {name: type(each).__name__ for name, each in model.named_modules(remove_duplicate=False) if name}
    tensors = {name: each for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    return kinds | {name: list(each.shape) for name, each in tensors.items()}


def _auto_class(model: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(model.config, "vision_config") else AutoModelForCausalLM


@torch.no_grad()
def _merged(model: Any) -> Any:
    """Returns a copy in fp32 with any `peft` layers merged into the weights, as an adapter's folder is."""
    if not any(type(each).__module__.startswith("peft.") for each in model.modules()):
        return model
    # Given these, `deepcopy` takes no memory on the caller's GPU.
    on_host = {
        id(each): torch.nn.Parameter(each.to("cpu", torch.float32, copy=True)) for each in model.parameters()
    }
    model = copy.deepcopy(model, on_host).to("cpu", torch.float32).eval()
    ids = torch.arange(8)[None]
    before = model(input_ids=ids).logits
    _merge_within(model)
    if getattr(model, "_hf_peft_config_loaded", False):
        # `transformers` loaded the adapters itself, and would save the weights under the adapters' names.
        model._hf_peft_config_loaded, model._weight_conversions = False, None
    # An adapter on an embedding that is tied to the head, for one, would change both.
    if not torch.allclose(model(input_ids=ids).logits, before, rtol=0, atol=_MERGE_TOLERANCE):
        raise UserError("`model` has adapters that change its results when they are merged into its weights.")
    return model


def _merge_within(parent: Any) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer  # slow to import

    child: Any
    for name, child in list(parent.named_children()):
        is_active = not getattr(child, "disable_adapters", False)
        if hasattr(child, "unload_and_optionally_merge_module"):
            setattr(parent, name, child.unload_and_optionally_merge_module(is_active, False, None))
        elif isinstance(child, BaseTunerLayer):
            if is_active and not child.merged:
                child.merge()
            setattr(parent, name, child.get_base_layer())
        _merge_within(getattr(parent, name))


def _load_if_equal(name: str, model: Any, trusted: bool) -> Any:
    """Returns the model that is stored under `name`, if it has the same config and weights. Else None."""
    options = {"local_files_only": True, "trust_remote_code": trusted}
    try:
        if not name or _essence(AutoConfig.from_pretrained(name, **options)) != _essence(model.config):
            return None
        origin, report = _auto_class(model).from_pretrained(
            name, dtype="auto", use_safetensors=True, output_loading_info=True, **options
        )
    except (OSError, ValueError, RuntimeError):  # the files are gone, or are not ones that we read
        return None
    stored, held = origin.state_dict(), model.state_dict()
    if report["missing_keys"] or stored.keys() != held.keys():
        return None
    is_equal = all(torch.equal(stored[key].float(), each.cpu().float()) for key, each in held.items())
    return origin if is_equal else None


def _essence(config: Any) -> dict[str, Any]:
    """Returns a config's settings, less those that say only where and in what precision it was loaded."""

    def essential(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            name: essential(value) if isinstance(value, dict) else value
            for name, value in settings.items()
            if name not in (*fingerprints.INCIDENTAL, "dtype", "_commit_hash")
        }

    return essential(config.to_dict())


def _save_weights(model: Any, folder: Path) -> None:
    # Saving edits the config, so it is given a stand-in that shares only the layers.
    stand_in = copy.copy(model)
    stand_in.config, stand_in.generation_config = copy.deepcopy(model.config), GenerationConfig()
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    if getattr(model.config, "tie_word_embeddings", False) and not torch.equal(head.cpu(), embedding.cpu()):
        # The caller has untied them, as peft's `modules_to_save` does.
        stand_in.config.tie_word_embeddings = False
    stand_in.should_save_on_this_rank = lambda _: True  # each process of a launch has a folder of its own
    stand_in.save_pretrained(folder)


def _tokenizer_for(model: Any, given: Any, trusted: bool) -> Any:
    """`given` is a tokenizer, a processor, or the name of one."""
    may_be_text = model.config.model_type in TEXT_ONLY_FAMILIES | GRID_FAMILIES
    is_multimodal = hasattr(model.config, "vision_config") and (
        not may_be_text or isinstance(given, ProcessorMixin)
    )
    noun, auto_class = ("processor", AutoProcessor) if is_multimodal else ("tokenizer", AutoTokenizer)
    if not isinstance(given, str | Path):
        if not isinstance(given, ProcessorMixin if is_multimodal else PreTrainedTokenizerBase):
            raise UserError(f"`tokenizer` is of type {type(given).__name__}. Give this model's {noun}.")
        return copy.deepcopy(given)
    where = f"at {given}" if given else "for a model that has no name"
    missing = UserError(f"No {noun} was found {where}. Give the model's {noun} as `tokenizer=`.")
    if not given:
        raise missing
    try:
        found = auto_class.from_pretrained(given, trust_remote_code=trusted)
    except (OSError, ValueError, TypeError) as error:
        raise missing from error
    text = getattr(found, "tokenizer", found)
    if len(text) <= len(text.all_special_ids):  # what it builds when the files are absent
        raise missing
    return found


def _save_tokenizer(tokens: Any, folder: Path) -> None:
    # A tokenizer remembers how its last call padded and cut, which would change its fingerprint.
    if backend := getattr(getattr(tokens, "tokenizer", tokens), "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
    tokens.save_pretrained(folder)
