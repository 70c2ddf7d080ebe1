"""Paths as users type them.

Turns a file's bytes into text, for every reader of users' files.

Where a command may write a file: it replaces only an earlier output of the same kind.
"""

import codecs
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from posttrain.core.errors import UserError, explaining_storage_errors


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. A name like `~draft`, on which `Path.expanduser` raises, stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


WESTERN = "cp1252"
"""The one code page that is guessed. Detectors confuse code pages with one another, as "£5" with "Ł5"."""

_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WESTERN)


def detect_encoding(sample: bytes) -> str | None:
    """A Unicode encoding, which is certain, or else `WESTERN`, which is a guess. None if it is no text."""
    import chardet

    return chardet.detect(sample, include_encodings=_CANDIDATES, compat_names=False)["encoding"]


def codec_named(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Python also has codecs that are not for text, such as hex.
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding {encoding!r} is not a known encoding. Write one such as utf-8, cp1250 or shift_jis."
        ) from None
    return codecs.lookup(encoding).name


def destination(
    flag: str, name: str, kind: str, is_ours: Callable[[Path], bool], inputs: Iterable[str | Path | None] = ()
) -> Path:
    """The path to write, whose folder may not exist yet. Ask before the work, so a slip costs no wait.

    `is_ours` tells whether a file is `kind`, such as "a fit". An empty file has nothing to lose.
    """
    path = expanded(name)
    with explaining_storage_errors(f"write {path}"):
        if any(parent.is_file() for parent in path.parents):
            fault = "lies inside a file"
        elif any(_same(path, expanded(each)) for each in inputs if each):
            fault = "is one of the sources or other files of this command"
        elif path.exists() and not path.is_file():
            fault = "is a folder or a device"
        elif path.exists() and path.stat().st_size and not is_ours(path):
            raise UserError(
                f"{flag} {path} exists, and is not {kind} as posttrain wrote it. It is left as it is. "
                "Name another file, or delete that one first."
            )
        else:
            return path
    raise UserError(f"{flag} {path} {fault}. Name another file to write.")


def start_of(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.absolute() == other.absolute()
