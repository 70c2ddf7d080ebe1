"""Chat messages in one form, from OpenAI's, ShareGPT's and those that were flattened into a cell.

A message's content is text, unless it holds an image: then it is a list of text and image parts.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from posttrain.data.pictures import Picture
from posttrain.data.rejected import UnusableRow
from posttrain.data.values import as_text, parse_printed

Message = dict[str, Any]

IMAGE_MARK = "<image>"
SPEAKERS = ("user", "assistant", "system", "developer", "tool", "function", "ipython")
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
    "observation": "tool",
}


def as_text_or_messages(value: Any) -> str | list[Message]:
    if isinstance(value, str) and _PRINTED_MESSAGES.match(value):
        value = parse_printed(value)
        if isinstance(value, str):
            raise UnusableRow("chat messages stored as text that is not valid JSON")
    if not isinstance(value, dict | list):
        return as_text(value)
    items = value if isinstance(value, list) else [value]
    if len(items) == 1 and isinstance(items[0], str):
        return as_text(items[0])
    return [as_message(item) for item in items]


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


def pictures_in(messages: Iterable[Mapping[str, Any]]) -> list[Picture]:
    return [part["image"] for message in messages for part in parts_of(message) if part["type"] == "image"]


def as_message(item: Any) -> Message:
    if not isinstance(item, dict) or not isinstance(role := item.get("role") or item.get("from"), str):
        raise UnusableRow("a list or object where text, or messages with role and content, should be")
    role = unicodedata.normalize("NFKC", role).strip().lower().rstrip(".:")
    content = item.get("content", item.get("value"))
    # Parquet gives every message all the fields that any has, as nulls.
    rest = {
        key: value for key, value in item.items() if value not in (None, []) and key not in ("from", "value")
    }
    if role == "function_call":
        role, content, rest["tool_calls"] = "assistant", "", content
    if "tool_calls" in rest:
        calls = _parsed(rest["tool_calls"])
        rest["tool_calls"] = [_as_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return rest | {"role": _SHAREGPT_ROLES.get(role, role), "content": _as_content(content)}


def _as_content(content: Any) -> str | list[dict[str, Any]]:
    if not isinstance(content, list):
        return as_text(content)
    parts = [_as_part(part) for part in content]
    if any(part["type"] == "image" for part in parts):
        return [part | {"text": as_text(part["text"])} if "text" in part else part for part in parts]
    return as_text("".join(part["text"] for part in parts))


def _as_part(part: Any) -> dict[str, Any]:
    if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
        sources = map(part.get, ("image", "image_url", "url", "path"))
        return {"type": "image", "image": next(filter(None, sources), None)}
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    raise UnusableRow("a message holds something other than text and images")


def _as_call(call: Any) -> dict[str, Any]:
    """Chat templates want the arguments as an object, where OpenAI's format has them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRow("a tool call has no function name")
    named = {"name": function["name"], "arguments": _parsed(function.get("arguments") or {})}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRow("a tool call is not valid JSON") from None
