"""Turns the ways in which `transformers` fails to load something into one clear message."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from posttrain.core.errors import UserError

_FAILURES = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    RuntimeError,
    ImportError,
    SafetensorError,
    StrictDataclassError,
)


@contextmanager
def explaining_load(flag: str, name: str, location: str | None = None) -> Iterator[None]:
    """`location` is where `name` was looked for, if that is elsewhere."""
    location = location or name
    try:
        with quiet_transformers():
            yield
    except _FAILURES as error:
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
