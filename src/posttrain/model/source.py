"""Finds and loads the model that a user names, or says in one clear message why it cannot.

The config is read at once, so that a wrong name fails quickly. The weights are read only when asked for.
"""

import difflib
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, Self

import torch
import transformers
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from posttrain.config import ModelSettings
from posttrain.core import objects, progress
from posttrain.core.errors import UserError, explaining_storage_errors
from posttrain.core.files import expanded
from posttrain.model import fingerprints
from posttrain.model.calibration import CALIBRATION, Calibration
from posttrain.model.fingerprints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_base
from posttrain.model.grids import GRID_FAMILIES
from posttrain.model.lora import Lora
from posttrain.model.snapshot import Snapshot
from posttrain.model.tokenizer import Tokenizer
from posttrain.model.vision import TEXT_ONLY_FAMILIES, ImageStore
from posttrain.runs import Steps, checkpoint_file, resolve_model, run_of, trained_settings

logger = logging.getLogger(__name__)


_SAMPLED_BYTES = 4096
_GENERATION = "generation_config.json"
_PROCESSOR_FILES = (
    *(f"{name}_config.json" for name in ("processor", "preprocessor", "video_preprocessor")),
    "chat_template.json",
)


class ModelSource:
    def __init__(
        self,
        model: str | Path,
        *,
        split_images: bool | None = None,
        trust_remote_code: bool = False,
        flag: str = "--model",
        warn_if_stale: bool = True,
    ) -> None:
        """`model` is a Hub id, a run's checkpoint, a loaded model's name, or a model, run or adapter folder.

        Unless `split_images` is given, a run's images are split as they were in its training.
        """
        if split_images is None:
            split_images = bool(trained_settings(model).get("split_images"))
        self.name, self._split_images, self._flag = str(model), split_images, flag
        self.trusted = trust_remote_code
        self.snapshot = self._take_snapshot() if objects.is_object(model) else None
        if checkpoint := checkpoint_file(model):
            from posttrain.model.from_checkpoint import CheckpointSnapshot  # It imports this module.

            self.snapshot = CheckpointSnapshot(checkpoint, self.trusted)
        location = self.snapshot.location if self.snapshot else resolve_model(model)
        folder = expanded(location)
        self.adapter = folder if (folder / ADAPTER_CONFIG).is_file() else None
        self.location = str(folder) if folder.is_dir() else location
        with self._explaining():
            self.adapter_config = json.loads((folder / ADAPTER_CONFIG).read_bytes()) if self.adapter else {}
            self.base = self.snapshot.base if self.snapshot else self.location
            if self.adapter:
                self.base = find_base(self.adapter, self.adapter_config["base_model_name_or_path"])
            require_model_folder(self.base)
            self.calibration = Calibration.read(folder)
            """How its matrices are rounded at 4 bits. A trainer may replace it before the model loads."""
            self.own_lora = _own_lora(folder, self.adapter_config) if self.adapter else None
            """The shape of its adapters, if we trained them."""
            self.config: Any = AutoConfig.from_pretrained(self.base, trust_remote_code=self.trusted)
        self.is_multimodal = hasattr(self.config, "vision_config")
        self._why_text_only: str | None = None
        if self.config.model_type in TEXT_ONLY_FAMILIES:
            self._why_text_only = f"posttrain cannot yet give images to a {self.config.model_type} model"
        self._class: Any = AutoModelForCausalLM
        known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if self.is_multimodal:
            self._class, known = AutoModelForImageTextToText, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        self.has_own_code = self.trusted and self._class.__name__ in getattr(self.config, "auto_map", {})
        if not (self.config.model_type in known or self.has_own_code) or self.config.is_encoder_decoder:
            raise UserError(
                f"{flag} {self.name} is a {self.config.model_type} model, not a causal language model."
            )
        if getattr(self.config, "quantization_config", None):
            raise UserError(f"{flag} {self.name} is already quantized. Name the model that it was made from.")
        if warn_if_stale and (run := run_of(model)) and (stale := Steps.of(*run, model).warning()):
            logger.warning("%s: %s Run its command again to bring model/ up to date.", run[0], stale)

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        split_images, trusted = settings.split_images, settings.trust_remote_code
        return cls(settings.model, split_images=split_images, trust_remote_code=trusted)

    def _take_snapshot(self) -> Snapshot:
        """A command may open its model several times, and the weights are compared and written once."""

        def take(model: Any) -> Snapshot:
            with (
                progress.task(f"Reading {self.name}"),
                quiet_transformers(),
                explaining_storage_errors(f"write {self.name} to a temporary folder, which TMPDIR sets"),
            ):
                return Snapshot(model, objects.tokenizer_of(self.name), self.trusted)

        return objects.made_from(self.name, take)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self._explaining():
            where, (image_store, why_text_only) = self._tokenizer_location, self._image_store()
            if image_store:
                tokenizer = image_store.processor.tokenizer
            else:
                tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=self.trusted)
            has_no_processor = why_text_only or self.config.model_type in GRID_FAMILIES
            files = (fingerprints.fetch(where, name) for name in _PROCESSOR_FILES if has_no_processor)
            processor_files = {Path(file).name: Path(file).read_bytes() for file in files if file}
            if older := processor_files.pop("chat_template.json", None):
                tokenizer.chat_template = tokenizer.chat_template or json.loads(older)["chat_template"]
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what it builds when the files are absent
            raise UserError(
                f"{self._flag} {self.name} has no tokenizer. Save one there with `save_pretrained`."
            )
        stop_ids: set[int] = set()
        for holder in (self._generation(), self.config, tokenizer):
            ids = getattr(holder, "eos_token_id", None)
            if ids is not None:
                stop_ids.update([ids] if isinstance(ids, int) else ids)
        vocabulary = self.config.get_text_config().vocab_size
        return Tokenizer(
            tokenizer,
            frozenset(stop_ids),
            vocabulary,
            self._context(),
            image_store,
            why_text_only,
            processor_files,
        )

    def _image_store(self) -> tuple[ImageStore | None, str | None]:
        """Returns what takes in the model's images or, if it has a tower that cannot be used, the reason."""
        if not self.is_multimodal:
            return None, None
        why = self._why_text_only
        if not why:
            try:
                where = self._tokenizer_location
                return ImageStore.load(where, self.config, self._split_images, self.trusted), None
            except ImportError:
                why = "its image processor needs a package that is not installed, such as torchvision"
            except OSError:
                if self.config.model_type not in GRID_FAMILIES:
                    raise
                why = "it has no preprocessor_config.json"
        logger.info("Only the text of %s is used, as %s. Its other weights are kept.", self.name, why)
        return None, why

    def prefer_text(self, why: str) -> None:
        """Makes a text model of one of Qwen's, which are as often used for text alone as for images."""
        if self.config.model_type in GRID_FAMILIES:
            self._why_text_only = why
            vars(self).pop("tokenizer", None)

    @property
    def sees(self) -> bool:
        return self.tokenizer.image_store is not None

    def fingerprints(self, vision_tower: str | None = None) -> dict[str, str]:
        """Digests everything in the model's files that decides a result, under names like "--model's config".

        A `vision_tower` that is to be joined to the model is digested too. The joined files would not do, as
        they depend on the version of `transformers`.
        """
        stop_ids = self.tokenizer.stop_ids  # this also fetches a Hub model's tokenizer
        with self._explaining():
            parts = fingerprints.of_network(self.base)
            parts |= fingerprints.of_tokens(self._tokenizer_location, stop_ids)
            if self.adapter:
                parts["adapters"] = fingerprints.of_adapter(self.adapter)
            if (Path(self.location) / CALIBRATION).is_file():
                parts["calibration"] = fingerprints.of_files([Path(self.location) / CALIBRATION])
            if self.has_own_code:
                classes = [each for each in self.config.auto_map.values() if isinstance(each, str)]
                parts["code"] = fingerprints.of_code(self.base, sorted(classes))
        if self.snapshot and self.snapshot.digest:
            parts = {"weights": self.snapshot.digest}
        named = _named(self._flag, parts)
        if vision_tower:
            with explaining_load("--vision-tower", vision_tower):
                images = {"image processor": fingerprints.of_image_processor(vision_tower)}
                named |= _named("--vision-tower", fingerprints.of_network(vision_tower) | images)
        return named

    def fingerprint(self) -> str | None:
        """Returns the version 1 fingerprint, which `score` stored. It samples a folder's weight files."""
        if self.snapshot and (self.snapshot.has_weights or not Path(self.base).is_dir()):
            # Its name tells nothing, and a small edit could fall between the blocks.
            return fingerprints.of_network(self.base)["weights"]
        folder = Path(self.base if self.snapshot else self.location)
        if not folder.is_dir():
            return None
        digest = hashlib.sha256()
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                size = path.stat().st_size
                for start in range(0, size, max(_SAMPLED_BYTES, size // 1024)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLED_BYTES))
        return digest.hexdigest()[:16]

    def skeleton(self) -> Any:
        """The model with no memory behind its weights."""
        with self._explaining(), torch.device("meta"):
            return self._class.from_config(self.config, trust_remote_code=self.trusted)

    def load(self, *, as_saved: bool = False, merge_adapter: bool = True) -> Any:
        """The plain `transformers` model, in fp32 unless `as_saved`."""
        merge = self.adapter is not None and merge_adapter
        with self._explaining():
            loaded: Any = self._class.from_pretrained(
                self.base,
                dtype="auto" if as_saved and not merge else torch.float32,
                # A vision tower keeps torch's fast attention.
                attn_implementation=None if self.is_multimodal else "eager",
                use_safetensors=True,
                trust_remote_code=self.trusted,
                output_loading_info=True,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
            for module in model.modules():
                if hasattr(module, "scalar_embed_scale"):  # A 16-bit load would round Gemma's.
                    module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=torch.float32)
            if merge:
                from peft import PeftModel  # slow to import

                if not (Path(self.location) / ADAPTER_WEIGHTS).is_file():
                    raise ValueError(f"it has no {ADAPTER_WEIGHTS}")
                adapted = PeftModel.from_pretrained(model, self.location, torch_device="cpu")
                model = adapted.merge_and_unload().requires_grad_()
            if self.calibration:
                self.calibration.attach_to(model)
        if self.location != self.base and (generation := self._generation()):
            model.generation_config = generation
        return model

    @cached_property
    def typical_weight(self) -> float:
        """The size of its matrices' values, which differs tenfold between models. Rates follow it."""
        model = self.load(as_saved=True, merge_adapter=False)
        return median(size_of(each) for each in model.parameters() if each.dim() > 1)

    @property
    def _tokenizer_location(self) -> str:
        has_own = (Path(self.location) / "tokenizer_config.json").is_file()
        return self.location if has_own else self.base

    def _generation(self) -> GenerationConfig | None:
        own = Path(self.location)
        try:
            return GenerationConfig.from_pretrained(own if (own / _GENERATION).is_file() else self.base)
        except (OSError, ValueError):
            return None

    def _context(self) -> int | None:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond this, every angle changes with the sequence's length
            return int(rope["original_max_position_embeddings"])
        return getattr(config, "max_position_embeddings", None)

    def _explaining(self) -> AbstractContextManager[None]:
        return explaining_load(self._flag, self.name, self.location)


def _own_lora(folder: Path, config: dict[str, Any]) -> Lora | None:
    if not (folder / ADAPTER_WEIGHTS).is_file():
        return None
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        base = (file.metadata() or {}).get("lora_base")
    return Lora(config["r"], config["lora_alpha"], base=base) if base else None


def _named(flag: str, parts: dict[str, str]) -> dict[str, str]:
    return {flag if part == "weights" else f"{flag}'s {part}": digest for part, digest in parts.items()}


_FAILURES = (
    OSError,
    MemoryError,
    ValueError,
    KeyError,
    TypeError,
    RuntimeError,
    ImportError,
    SafetensorError,
    StrictDataclassError,
)
# torch and safetensors have no class for this on the CPU, and say it only in their messages.
_NO_MEMORY = re.compile(
    r"(can't|cannot) allocate memory|not enough memory|out of memory|bad_alloc", re.IGNORECASE
)


@contextmanager
def explaining_load(flag: str, name: str, location: str | None = None) -> Iterator[None]:
    """Turns a failure to load into a UserError. `location` is where `name` was looked for, if elsewhere."""
    location = location or name
    try:
        with quiet_transformers(), explaining_storage_errors(f"load {flag} {name}"):
            yield
    except _FAILURES as error:
        if reason := _lack_of_memory(error) or _lack_of_access(error, location):
            raise UserError(f"Cannot load {flag} {name}: {reason}") from error
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{flag} {name} needs Python code of its own. That runs only with --trust-remote-code, and "
                "never for a --vision-tower."
            ) from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if not Path(location).exists():
            cause = (
                f"there is no folder {location}{_nearest_folder(location)}, and no such model "
                f"could be fetched from the Hub ({cause.rstrip('.')})"
            )
        advice = "Check its spelling. Name a Hub id, a run folder, or a folder with safetensors weights."
        raise UserError(f"Cannot load {flag} {name}: {cause.rstrip('.')}.\n{advice}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and its causes, as `transformers` wraps what really went wrong in an OSError."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _lack_of_memory(error: BaseException) -> str | None:
    if any(isinstance(each, MemoryError) or _NO_MEMORY.search(str(each)) for each in _causes(error)):
        return "the memory ran out.\nClose other programs, or use a smaller model."
    return None


def _lack_of_access(error: BaseException, location: str) -> str | None:
    for each in _causes(error):
        if isinstance(each, GatedRepoError):
            return (
                f"{each.repo_id or 'it'} is a gated model.\nAsk for access on its Hub page, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        if isinstance(each, RepositoryNotFoundError):  # the Hub gives one answer for both
            return (
                f"the Hub has no model {each.repo_id or location}{_nearest_folder(location)}, or it is "
                "private.\nIf the name is right, run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(each, HfHubHTTPError) and each.response.status_code in (401, 403):
            return (
                f"there is no such folder{_nearest_folder(location)}, and the Hub refused access.\n"
                "If it is a Hub id, run `hf auth login` with a token that may read it."
            )
    return None


def _nearest_folder(location: str) -> str:
    path = Path(location)
    siblings = [str(each) for each in path.parent.glob("*/")] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(str(path), siblings, n=1, cutoff=0.8)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def require_model_folder(location: str) -> None:
    path = Path(location)
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"{location} has no config.json")
    if path.is_file():
        raise ValueError(f"{location} is a file")
    if not path.exists() and (location.startswith((".", "/", "~")) or location.count("/") > 1):
        raise ValueError("that is no Hub id")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides the progress bars of `transformers`, which would tear ours."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def size_of(weights: torch.Tensor) -> float:
    """Returns the root mean square of a tensor's first values."""
    return float(weights.detach().flatten()[:65536].float().square().mean().sqrt())
