"""The errors that a user has to act on, including the refusal of files that a newer release wrote."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

_STORAGE_ADVICE = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, then run the same command again."
    ),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check its permissions, or use another path."),
    errno.ENAMETOOLONG: "Use a shorter path.",
}


class UserError(Exception):
    """The input or settings are at fault. The message says what is wrong, where, and what to do."""


@contextmanager
def explaining_storage_errors(action: str) -> Iterator[None]:
    """Raise a full disk or a forbidden path as a UserError: "Cannot {action}: ...". Other errors pass."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and give the error number only in their message.
        in_message = re.search(r"\(os error (\d+)\)", str(error))
        number = int(in_message[1]) if in_message else getattr(error, "errno", None)
        if isinstance(error, UserError) or number not in _STORAGE_ADVICE:
            raise
        where = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
        raise UserError(
            f"Cannot {action}: {os.strerror(number)}{where}. {_STORAGE_ADVICE[number]}"
        ) from error


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put the place at fault in front of a UserError's message."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error.__cause__


Kind = Literal["run", "fit", "job"]

FORMATS: dict[Kind, int] = {"run": 2, "fit": 1, "job": 1}
"""The version of each stored format. docs/compatibility.md says when one is raised."""

MANIFEST = "posttrain.json"
"""The file that marks an output folder as ours, and gives its `run` format."""

CONFIG = "config.toml"
"""This file lies beside the manifest, and holds the same settings in the form that --config reads."""


def refuse_newer(kind: Kind, found: int, path: Path, otherwise: str) -> None:
    """Raises if format `found` is too new to read. `otherwise` says what to do short of upgrading."""
    if found > FORMATS[kind]:
        raise UserError(
            f"{path} was written by a newer posttrain ({kind} format {found}; this one reads "
            f"{FORMATS[kind]}). Upgrade posttrain, or {otherwise}."
        )
