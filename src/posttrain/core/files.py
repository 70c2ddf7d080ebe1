"""Handles the files that users name: their paths, their encodings, and whether one may be overwritten.

A command replaces only an earlier output of the same kind, so a slip in a path never destroys other work.
"""

import codecs
import math
import os
import re
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from posttrain.core import durable
from posttrain.core.errors import UserError, explaining_storage_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def expanded(path: str | os.PathLike[str]) -> Path:
    """Expands `~` to the home folder. A name like `~draft`, on which `Path.expanduser` raises, is kept."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


WESTERN = "cp1252"
"""The one code page that is guessed. Detectors confuse code pages with one another, as "£5" with "Ł5"."""

_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WESTERN)


def detect_encoding(sample: bytes) -> str | None:
    """Returns a Unicode encoding if it is certain, `WESTERN` as a guess, or None if this is not text."""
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
    """Returns the path for an output file, or raises if writing there would destroy something.

    `is_ours` tells whether an existing file is `kind`, such as "a fit", and so may be replaced. Call this
    before the work, so that a slip costs no wait. The file's folder may not exist yet.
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


Inches = tuple[float, float]

_MAX_BYTES = 1 << 26
_POINTS_PER_INCH = 72
_SVG_SIZE = re.compile(rb'<svg [^>]*?width="(\d+\.?\d*)pt" height="(\d+\.?\d*)pt"')
_PDF_SIZE = re.compile(rb"/MediaBox \[ 0 0 (\d+\.?\d*) (\d+\.?\d*) \]")


def save_figure(figure: "Figure", path: Path, dpi: int) -> None:
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with durable.replacing_file(path) as unfinished:
            figure.savefig(unfinished, format=path.suffix[1:].lower(), dpi=dpi)


def is_our_figure(path: Path, sizes: Iterable[Inches], dpi: int) -> bool:
    """Whether Matplotlib drew this at one of `sizes`. Plots that users already have bear no other mark."""
    contents = start_of(path, _MAX_BYTES)
    if b"Matplotlib" not in contents:
        return False
    if contents.startswith(b"\x89PNG") and len(contents) >= 24:
        found = [pixels / dpi for pixels in struct.unpack_from(">II", contents, 16)]
    elif match := _SVG_SIZE.search(contents) or _PDF_SIZE.search(contents):
        found = [float(points) / _POINTS_PER_INCH for points in match.groups()]
    else:
        return False
    return any(math.dist(found, size) < 2 / dpi for size in sizes)
