"""Turns the ways in which `transformers` fails to load something into one clear message."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    StrictDataclassError,
)
from safetensors import SafetensorError

from posttrain.core.errors import UserError, explaining_storage_errors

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
    """`location` is where `name` was looked for, if that is elsewhere."""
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
    """`transformers` raises an OSError of its own from whatever really went wrong."""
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
            return "the Hub refused access.\nRun `hf auth login` with a token that may read this model."
    return None


def _nearest_folder(location: str) -> str:
    path = Path(location)
    siblings = [str(each) for each in path.parent.glob("*/")] if path.parent.is_dir() else []
    return "".join(
        f" (did you mean {name}?)" for name in difflib.get_close_matches(str(path), siblings, n=1, cutoff=0.8)
    )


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
    """Its progress bars would tear ours."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
