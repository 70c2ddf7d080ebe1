"""A row's images: found, checked and decoded to upright RGB, however they were saved."""

import base64
import functools
import hashlib
import io
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.core.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from posttrain.data.rejected import UnusableRow

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run outside programs
_INLINE = "inline data"


@dataclass(frozen=True)
class Picture:
    source: Path | bytes = field(repr=False, compare=False)
    digest: str
    """Of the file's bytes, so that a path and the same bytes in Parquet are one picture."""
    size: tuple[int, int]

    def open(self) -> "Image":
        if isinstance(self.source, bytes):
            return _decode(self.source, _INLINE)
        return _decode(_read(self.source), str(self.source))


def find_picture(value: Any, *folders: Path) -> Picture:
    """From a path, a data URL, bytes, or the forms in which `datasets` and OpenAI's messages hold them.

    A relative path is looked for in each of `folders`.
    """
    if isinstance(value, dict):
        return find_picture(next(filter(None, map(value.get, ("bytes", "path", "url"))), None), *folders)
    if hasattr(value, "save"):  # `datasets` decodes its images
        value.convert("RGB" if value.mode == "CMYK" else value.mode).save(saved := io.BytesIO(), "PNG")
        value = saved.getvalue()
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except ValueError:
            raise UnusableRow("an image's data URL is not base64") from None
    if isinstance(value, bytes):
        return Picture(value, *_inspect(value, _INLINE))
    if not isinstance(value, str) or "\0" in value:
        raise UnusableRow("an image is neither a path nor bytes")
    if value.startswith(("http://", "https://")):
        raise UnusableRow("an image is a web address, which is not fetched; download it and give its path")
    name = value.strip().removeprefix("file://")
    paths = [folder / spelling for folder in folders for spelling in (name, name.replace("\\", "/"))]
    path = next(filter(os.path.exists, paths), paths[0])
    try:
        return _from_file(path, path.stat().st_mtime_ns)
    except OSError as error:
        raise UnusableRow(f"an image cannot be read ({error.strerror}): {path}") from None
    except UnicodeError:
        raise UnusableRow(f"an image path is not valid text on this system: {name!a:.80}") from None


@functools.lru_cache(maxsize=1 << 14)  # rows often share an image
def _from_file(path: Path, modified: int) -> Picture:
    return Picture(path, *_inspect(_read(path), str(path)))


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise UnusableRow(f"an image is not a file: {path}")
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)


def _inspect(contents: bytes, name: str) -> tuple[str, tuple[int, int]]:
    return hashlib.sha256(contents).hexdigest(), _decode(contents, name).size


def _decode(contents: bytes, name: str) -> "Image":
    from PIL import Image, ImageOps

    too_large = UnusableRow(
        f"an image is over the limit of {MAX_IMAGE_PIXELS:,} pixels or {MAX_IMAGE_BYTES:,} bytes: {name}"
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            stored = Image.open(io.BytesIO(contents), formats=_FORMATS)
        if len(contents) > MAX_IMAGE_BYTES or stored.width * stored.height > MAX_IMAGE_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = image.convert("I").point(lambda level: level / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        raise UnusableRow(f"an image is damaged, or is none of {', '.join(_FORMATS)}: {name}") from None
