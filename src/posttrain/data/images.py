"""A row's images: found, checked and decoded to upright RGB, however they were saved.

Puts a row's images in their places among its messages.
"""

import base64
import functools
import hashlib
import io
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.core.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from posttrain.core.text import counted
from posttrain.data.messages import IMAGE_MARK, Message, images_in, parts_of
from posttrain.data.rejected import UnusableRow

if TYPE_CHECKING:
    from PIL.Image import Image


_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run outside programs
_INLINE = "inline data"


@dataclass(frozen=True)
class ImageRef:
    source: Path | bytes = field(repr=False, compare=False)
    digest: str
    """Of the file's bytes, so that a path and the same bytes in Parquet are one picture."""
    size: tuple[int, int]

    def open(self) -> "Image":
        if isinstance(self.source, bytes):
            return _decode(self.source, _INLINE)
        return _decode(_read(self.source), str(self.source))


def find_image(value: Any, *folders: Path) -> ImageRef:
    """From a path, a data URL, bytes, or the forms in which `datasets` and OpenAI's messages hold them.

    A relative path is looked for in each of `folders`.
    """
    if isinstance(value, dict):
        return find_image(next(filter(None, map(value.get, ("bytes", "path", "url"))), None), *folders)
    if hasattr(value, "save"):  # `datasets` decodes its images
        value.convert("RGB" if value.mode == "CMYK" else value.mode).save(saved := io.BytesIO(), "PNG")
        value = saved.getvalue()
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except ValueError:
            raise UnusableRow("an image's data URL is not base64") from None
    if isinstance(value, bytes):
        return ImageRef(value, *_inspect(value, _INLINE))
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
def _from_file(path: Path, modified: int) -> ImageRef:
    return ImageRef(path, *_inspect(_read(path), str(path)))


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


def illustrate(
    messages: list[Message], images: Sequence[Any] | None, folders: Sequence[Path]
) -> list[Message]:
    """`images` fill the placeholders in order, or else open the first user turn.

    None means that the table has no image column. `<image>` is then only text, as it is in SVG.
    """
    if images is not None:
        messages = [message | {"content": _split_at_marks(message)} for message in messages]
    places = sum(source is None for source in images_in(messages))
    if images and not places:
        at = next(at for at, message in enumerate(messages) if message["role"] == "user")
        opening = [{"type": "image", "image": None}] * len(images)
        messages[at]["content"], places = opening + messages[at]["content"], len(images)
    if places != len(images or ()):
        raise UnusableRow(f"{counted(len(images or ()), 'image')} for {counted(places, 'image placeholder')}")
    waiting = iter(images or ())

    def filled(message: Message) -> Message:
        parts: list[dict[str, Any]] = [
            part | {"image": find_image(part["image"] or next(waiting), *folders)}
            if "image" in part
            else part
            for part in parts_of(message)
        ]
        plain = all("text" in part for part in parts)
        return message | {"content": "".join(part["text"] for part in parts) if plain else parts}

    return [filled(message) for message in messages]


def _split_at_marks(message: Message) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in parts_of(message):
        if IMAGE_MARK not in part.get("text", ""):
            parts.append(part)
            continue
        # The space or line break that sets a mark apart goes with it, as templates add their own.
        for number, text in enumerate(re.split(rf"\s?{IMAGE_MARK}\s?", part["text"])):
            if number > 0:
                parts.append({"type": "image", "image": None})
            if text:
                parts.append({"type": "text", "text": text})
    return parts
