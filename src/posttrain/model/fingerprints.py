"""Fingerprints a model, so that a resumed run, or LoRA adapters, can tell that it is still the same one.

A fingerprint is a digest of the model's files. It holds no path, so a model may be moved. Loaded objects
would not do, since a job may alter them and they differ between versions of `transformers`.
"""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from posttrain.core import durable, progress
from posttrain.core.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_RECORD = "base_model.json"

# These say who saved a file and where, and change nothing that the model computes.
INCIDENTAL = {
    "_name_or_path",
    "name_or_path",
    "base_model_name_or_path",
    "transformers_version",
    "peft_version",
    "is_local",
    "local_files_only",
    "use_cache",
}
_VOCABULARIES = ("*.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt")
_TOKEN_SETTINGS = ("special_tokens_map", "added_tokens", "preprocessor_config", "processor_config")
_BYTES_WORTH_SHOWING = 1 << 30


def of_network(location: str) -> dict[str, str]:
    """Digests every byte of the weights, and the config. A Hub model is fetched if it is not cached."""
    config = _settings(_folder_of(location) / "config.json")
    name = config.get("transformers_weights", "model.safetensors")
    files = []
    if not name.endswith(".json") and (single := fetch(location, name)):
        files = [single]
    elif index := fetch(location, name.removesuffix(".index.json") + ".index.json"):
        files = get_checkpoint_shard_files(location, index)[0]
    # With no such files, only its name tells one model from another.
    return {"weights": of_files(map(Path, files)) if files else location, "config": _digest(config)}


def of_code(location: str, classes: Iterable[str]) -> str:
    """Digests the Python files that define these classes, each of which is named as `module.Class`."""
    files = (fetch(location, f"{name.rpartition('.')[0]}.py") for name in classes if "--" not in name)
    return _digest([_text(Path(file)) for file in files if file])


def of_adapter(folder: Path) -> str:
    config = _settings(folder / ADAPTER_CONFIG)
    # peft writes sets, in an order that differs from one process to the next.
    config = {
        name: sorted(map(str, each)) if isinstance(each, list) else each for name, each in config.items()
    }
    return _digest([config, of_files(folder.glob(ADAPTER_WEIGHTS))])


def of_tokens(location: str, stop_ids: Iterable[int]) -> dict[str, str]:
    """Digests the tokenizer and the chat template. A Hub model's tokenizer must have been loaded before."""
    folder = _folder_of(location)
    settings = [_settings(folder / f"{name}.json") for name in ("tokenizer_config", *_TOKEN_SETTINGS)]
    inline = [each.pop("chat_template", None) for each in settings]
    templates = _matching(folder, "chat_template.j*", "additional_chat_templates/*.jinja")
    vocabulary = _matching(folder, "tokenizer.json") or _matching(folder, *_VOCABULARIES)
    return {
        "tokenizer": _digest([settings, [*map(_text, vocabulary)], sorted(stop_ids)]),
        "chat template": _digest([inline, [*map(_text, templates)]]),
    }


def of_image_processor(location: str) -> str:
    files = (fetch(location, f"{name}_config.json") for name in ("preprocessor", "processor"))
    return _digest([_settings(Path(file)) for file in files if file])


@dataclass(frozen=True)
class BaseRecord:
    """The model that LoRA adapters were trained on. It is saved with them, as they suit no other."""

    location: str
    """A Hub id or an absolute path. In the record, a path starts from the adapters' folder."""
    fingerprints: dict[str, str]

    @classmethod
    def at(cls, location: str) -> Self:
        absolute = str(Path(location).resolve()) if Path(location).is_dir() else location
        return cls(absolute, of_network(location))

    def copied_into(self, parent: Path) -> Self:
        """The copy is named after its contents, so it is written once and never replaces another model."""
        kept = parent.resolve() / f"base-{_digest(self.fingerprints)[:8]}"
        if not kept.exists():
            with durable.replacing_folder(kept) as folder:
                # `copytree` would hide a full disk's error number in an error of its own.
                for file in filter(Path.is_file, Path(self.location).rglob("*")):
                    target = folder / file.relative_to(self.location)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, target)
        return replace(self, location=str(kept))

    def record_in(self, adapters: Path) -> None:
        is_path = Path(self.location).is_absolute()
        location = os.path.relpath(self.location, adapters.resolve()) if is_path else self.location
        (adapters / _RECORD).write_text(json.dumps(vars(self) | {"location": location}, indent=2))


def find_base(adapters: Path, named: str) -> str:
    """Returns the adapters' base model: the one `named` in their config, or that one moved with them."""
    advice = (
        f"If the base has moved, put its new path in base_model_name_or_path, in {adapters / ADAPTER_CONFIG}."
    )
    recorded = _read(adapters / _RECORD)
    is_gone = Path(named).is_absolute() and not (Path(named) / "config.json").is_file()
    if recorded is None and not is_gone:
        return named
    if recorded:
        found = {} if is_gone else of_network(named)
        if found == recorded.fingerprints:
            return named
        beside = (adapters / recorded.location).resolve()
        if (beside / "config.json").is_file() and BaseRecord.at(
            str(beside)
        ).fingerprints == recorded.fingerprints:
            return str(beside)
        if changed := [part for part in found if found[part] != recorded.fingerprints.get(part)]:
            raise UserError(
                f"The adapters in {adapters} were trained on another base model: the {' and '.join(changed)} "
                f"of {named} changed since then. Restore that model. {advice}"
            )
    raise UserError(f"The adapters in {adapters} were trained on {named}, which is not there. {advice}")


def _read(record: Path) -> BaseRecord | None:
    """Adapters from release 0.1.0, or from another program, have no record."""
    try:
        return TypeAdapter(BaseRecord).validate_json(record.read_bytes()) if record.is_file() else None
    except ValueError:
        raise UserError(f"{record} is damaged. Restore it, or delete it to use the base unchecked.") from None


def _folder_of(location: str) -> Path:
    """The folder itself, or a Hub id's snapshot in the cache."""
    if Path(location).is_dir():
        return Path(location)
    return Path(str(cached_file(location, "config.json"))).parent


def fetch(location: str, name: str) -> str | None:
    return cached_file(
        location,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _settings(path: Path) -> dict[str, Any]:
    def essential(pairs: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in pairs.items() if name not in INCIDENTAL}

    return dict(json.loads(path.read_bytes(), object_hook=essential)) if path.is_file() else {}


def _text(path: Path) -> str:
    """Git may change a file's line ends when it checks it out."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def of_files(paths: Iterable[Path]) -> str:
    stats = {path.absolute(): path.stat() for path in paths}
    return _of_contents(
        tuple((path, each.st_size, each.st_ino, each.st_ctime_ns) for path, each in stats.items())
    )


@functools.lru_cache(maxsize=16)
def _of_contents(files: tuple[tuple[Path, int, int, int], ...]) -> str:
    """Each path comes with its size, inode and time of change, so it is read again only if it has changed."""

    def read(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    slow = sum(size for _, size, *_ in files) > _BYTES_WORTH_SHOWING
    with (
        progress.task("Fingerprinting the weights") if slow else nullcontext(),
        ThreadPoolExecutor(4) as pool,
    ):
        return _digest([*pool.map(read, [path for path, *_ in files])])
