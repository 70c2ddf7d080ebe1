"""Saves plots, and tells ours from other pictures."""

import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from posttrain.core import durable
from posttrain.core.errors import explaining_storage_errors
from posttrain.core.files import start_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Inches = tuple[float, float]

_MAX_BYTES = 1 << 26
_POINTS_PER_INCH = 72
_SVG_SIZE = re.compile(rb'<svg [^>]*?width="(\d+\.?\d*)pt" height="(\d+\.?\d*)pt"')
_PDF_SIZE = re.compile(rb"/MediaBox \[ 0 0 (\d+\.?\d*) (\d+\.?\d*) \]")


def save(figure: "Figure", path: Path, dpi: int) -> None:
    with explaining_storage_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with durable.replacing_file(path) as unfinished:
            figure.savefig(unfinished, format=path.suffix[1:].lower(), dpi=dpi)


def is_plot(path: Path, sizes: Iterable[Inches], dpi: int) -> bool:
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
