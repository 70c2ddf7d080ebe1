"""Brings chat messages, in OpenAI's or ShareGPT's format, to one form, with their images in place.

A message's content is text, unless it holds an image: then it is a list of text and image parts.
"""

import base64
import functools
import hashlib
import io
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posttrain.core.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from posttrain.core.text import counted
from posttrain.data.columns import as_text, parse_printed
from posttrain.data.rejected import UnusableRow

if TYPE_CHECKING:
    from PIL.Image import Image

Message = dict[str, Any]

IMAGE_MARK = "<image>"
SPEAKERS = ("user", "assistant", "system", "developer", "tool", "function", "ipython")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
    "observation": "tool",
}


_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run outside programs
_INLINE = "inline data"


@dataclass(frozen=True)
class ImageRef:
    """An image that has been checked. Its pixels are not kept: `open` decodes them to upright RGB."""

    source: Path | bytes = field(repr=False, compare=False)
    digest: str
    """The hash of the file's bytes, so that a path and the same bytes in Parquet are one image."""
    size: tuple[int, int]

    def open(self) -> "Image":
        if isinstance(self.source, bytes):
            return _decode(self.source, _INLINE)
        return _decode(_read(self.source), str(self.source))


def as_messages(prompt: str | Sequence[Mapping[str, Any]]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*map(dict, prompt)]


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def text_of(message: Mapping[str, Any]) -> str:
    return "".join(part.get("text", IMAGE_MARK) for part in parts_of(message))


def is_trained(message: Mapping[str, Any]) -> bool:
    """OpenAI's format marks an assistant turn that is only context with a weight of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[ImageRef]:
    return [part["image"] for message in messages for part in parts_of(message) if part["type"] == "image"]


def is_chat(value: Any) -> bool:
    """Whether a value is a message or a list of them, rather than other structured data."""
    items = value if isinstance(value, list) else [value]
    return any(
        isinstance(item, dict)
        and not item.keys().isdisjoint(("role", "from"))
        and not item.keys().isdisjoint(("content", "value", "tool_calls"))
        for item in items
    )


def as_text_or_messages(value: Any, *, flattened: bool = False) -> str | list[Message]:
    """Reads a cell. A string is always text, unless its source has `flattened` lists to strings."""
    if flattened and isinstance(value, str) and _PRINTED_MESSAGES.match(value):
        parsed = parse_printed(value)
        if isinstance(parsed, str) and re.search(r"""["'](role|from)["']\s*:\s*["'](user|human)""", value):
            raise UnusableRow("chat messages stored as text that is not valid JSON")
        value = parsed if is_chat(parsed) else value
    if not isinstance(value, dict | list):
        return as_text(value)
    items = value if isinstance(value, list) else [value]
    if len(items) == 1 and isinstance(items[0], str):
        return as_text(items[0])
    return [as_message(item) for item in items]


def as_message(item: Any) -> Message:
    if not isinstance(item, dict) or not isinstance(role := item.get("role") or item.get("from"), str):
        raise UnusableRow("a list or object where text, or messages with role and content, should be")
    role = unicodedata.normalize("NFKC", role).strip().lower().rstrip(".:")
    content = item.get("content", item.get("value"))
    rest = {
        key: value for key, value in item.items() if value not in (None, []) and key not in ("from", "value")
    }
    if role == "function_call":
        role, content, rest["tool_calls"] = "assistant", "", content
    if "tool_calls" in rest:
        calls = _parse_call(rest["tool_calls"])
        rest["tool_calls"] = [_as_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return rest | {"role": _SHAREGPT_ROLES.get(role, role), "content": _as_content(content, role)}


def _as_content(content: Any, role: str) -> str | list[dict[str, Any]]:
    """A tool's result may be a list of data rather than of parts. It then becomes JSON text."""
    is_result = _SHAREGPT_ROLES.get(role, role) in ("tool", "function", "ipython")
    if not isinstance(content, list) or (is_result and not any(map(_is_part, content))):
        return as_text(content)
    parts = [_as_part(part) for part in content]
    if any(part["type"] == "image" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image", "image_url")


def _as_part(part: Any) -> dict[str, Any]:
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if kind in ("image", "image_url", "input_image"):
        sources = map(part.get, ("image", "image_url", "url", "path", "value"))
        return {"type": "image", "image": next(filter(None, sources), None)}
    if kind in ("text", "input_text", "output_text"):
        for text in map(part.get, ("text", "value", "content")):
            if isinstance(text, str):
                return {"type": "text", "text": as_text(text)}
        raise UnusableRow("a message has a text part with no `text`")
    raise UnusableRow(f"a message holds something other than text and images: a part of type {kind!r:.40}")


def _as_call(call: Any) -> dict[str, Any]:
    """Chat templates want the arguments as an object, where OpenAI's format has them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRow("a tool call has no function name")
    named = {"name": function["name"], "arguments": _parse_call(function.get("arguments") or {})}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _parse_call(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRow("a tool call is not valid JSON") from None


def place_images(
    messages: list[Message], images: Sequence[Any] | None, folders: Sequence[Path]
) -> list[Message]:
    """Puts `images` at the placeholders in order, or else at the start of the first user turn.

    `images` is None if the table has no image column. `<image>` is then only text, as it is in SVG.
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


def find_image(value: Any, *folders: Path) -> ImageRef:
    """Takes a path, a data URL, bytes, or an object that `datasets` or OpenAI wraps around one.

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
        return ImageRef(value, hashlib.sha256(value).hexdigest(), _decode(value, _INLINE).size)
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
    contents = _read(path)
    return ImageRef(path, hashlib.sha256(contents).hexdigest(), _decode(contents, str(path)).size)


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise UnusableRow(f"an image is not a file: {path}")
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)


def _decode(contents: bytes, name: str) -> "Image":
    from PIL import Image, ImageOps

    too_large = UnusableRow(
        f"an image is over the limit of {MAX_IMAGE_PIXELS:,} pixels or {MAX_IMAGE_BYTES:,} bytes: {name}"
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            stored = Image.open(io.BytesIO(contents), formats=_IMAGE_FORMATS)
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
        raise UnusableRow(f"an image is damaged, or is none of {', '.join(_IMAGE_FORMATS)}: {name}") from None
