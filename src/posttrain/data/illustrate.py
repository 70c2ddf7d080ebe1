"""Puts a row's images in their places among its messages."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posttrain.core.words import counted
from posttrain.data.messages import IMAGE_MARK, Message, parts_of, pictures_in
from posttrain.data.pictures import find_picture
from posttrain.data.rejected import UnusableRow


def illustrate(
    messages: list[Message], images: Sequence[Any] | None, folders: Sequence[Path]
) -> list[Message]:
    """`images` fill the placeholders in order, or else open the first user turn.

    None means that the table has no image column. `<image>` is then only text, as it is in SVG.
    """
    if images is not None:
        messages = [message | {"content": _split_at_marks(message)} for message in messages]
    places = sum(source is None for source in pictures_in(messages))
    if images and not places:
        at = next(at for at, message in enumerate(messages) if message["role"] == "user")
        opening = [{"type": "image", "image": None}] * len(images)
        messages[at]["content"], places = opening + messages[at]["content"], len(images)
    if places != len(images or ()):
        raise UnusableRow(f"{counted(len(images or ()), 'image')} for {counted(places, 'image placeholder')}")
    waiting = iter(images or ())

    def filled(message: Message) -> Message:
        parts: list[dict[str, Any]] = [
            part | {"image": find_picture(part["image"] or next(waiting), *folders)}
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
