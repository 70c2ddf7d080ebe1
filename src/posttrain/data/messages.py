"""Chat messages in one form, from OpenAI's, ShareGPT's and those that were flattened into a cell.

A message's content is text, unless it holds an image: then it is a list of text and image parts.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from posttrain.data.columns import as_text, parse_printed
from posttrain.data.rejected import UnusableRow

if TYPE_CHECKING:
    from posttrain.data.images import ImageRef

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


def as_text_or_messages(value: Any, *, flattened: bool = False) -> str | list[Message]:
    """A string is text, whatever it holds, unless it is from a place where lists are `flattened` to text."""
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


def is_chat(value: Any) -> bool:
    """Whether a value is a message or a list of them, rather than other structured data."""
    items = value if isinstance(value, list) else [value]
    return any(
        isinstance(item, dict)
        and not item.keys().isdisjoint(("role", "from"))
        and not item.keys().isdisjoint(("content", "value", "tool_calls"))
        for item in items
    )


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


def images_in(messages: Iterable[Mapping[str, Any]]) -> list["ImageRef"]:
    return [part["image"] for message in messages for part in parts_of(message) if part["type"] == "image"]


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
        calls = _parsed(rest["tool_calls"])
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
    named = {"name": function["name"], "arguments": _parsed(function.get("arguments") or {})}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRow("a tool call is not valid JSON") from None
