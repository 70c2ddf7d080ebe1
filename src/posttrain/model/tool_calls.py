"""Reads the tool calls in a model's turn, and writes the tokens that give it their results.

A conversation's token ids are only ever added to. Its history is never tokenized again, as that could give
other ids than those that were sampled.
"""

import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING
from posttrain.data import UnusableRow
from posttrain.data.messages import Message
from posttrain.model.template import Template

_PROBE = "posttrain_probe"
_BREAK = "\ufdd2"  # Unicode reserves it for programs' own use, so no text or template holds it.
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] | None
    """None if the call is malformed."""


class ToolFormat:
    """How one chat template writes calls and results. We learn that by rendering a call."""

    def __init__(self, template: Template, tools: Sequence[Any]) -> None:
        self._template, self._tools, self._tokenizer = template, list(tools), template.tokenizer
        added = [each.content for each in self._tokenizer.hf.added_tokens_decoder.values()]
        names = "|".join(re.escape(name) for name in added if len(name.strip()) > 1) or "(?!)"
        self._added_token = re.compile(f"(?={names})(.)", re.DOTALL)
        try:
            prompt = template.render([_USER], tools, add_generation_prompt=True)
            called = template.render([_USER, _calling(_PROBE)], tools)
            answered = self._render_results([{"role": "tool", "name": _PROBE, "content": _BREAK}], {})[1]
        except UnusableRow:
            prompt = called = answered = ""
        if template.is_plain or tools[0]["function"]["name"] not in prompt or _BREAK not in answered:
            raise UserError(
                "The model's chat template does not show tools, their calls and their results, so it cannot "
                "take --tools or --environment. ibm-granite/granite-4.0-350m and Qwen's models can."
            )
        self._tags = self._json_tags(called[_shared_length(prompt, called) :])
        self._parser = None if self._tags else self._library_parser()

    def parse(self, token_ids: Sequence[int], before: Sequence[int]) -> tuple[Message, list[ToolCall]]:
        """Returns a turn as a message, and its calls in order. `before` is all that precedes the turn."""
        if self._parser:
            message, calls = self._parse_by_library(token_ids, before)
        else:
            message, calls = self._parse_json(token_ids, before)
        if well_formed := [vars(each) for each in calls if each.arguments is not None]:
            message["tool_calls"] = [{"type": "function", "function": each} for each in well_formed]
        return message, calls

    def results_ids(
        self, results: Sequence[Message], last_token: int, kwargs: Mapping[str, Any]
    ) -> list[int]:
        """Returns the ids from the end of a turn with calls, through their results, to the next turn."""
        ending, text = self._render_results([self._inert(each) for each in results], kwargs)
        if last_token not in self._tokenizer.stop_ids:  # A stop string ended the turn, so it is closed here.
            text = "".join(self._tokenizer.control_tokens.findall(ending)[-1:]) + text
        ids = [each for part in text.split(_BREAK) for each in self._tokenizer.ids_of(part, continuing=True)]
        # Some templates open the results with the very token at which the model stopped.
        return (
            ids[1:] if last_token in self._tokenizer.stop_ids and ids[0] in self._tokenizer.stop_ids else ids
        )

    def _inert(self, message: Message) -> Message:
        """Splits each of the tokenizer's added tokens, special or not, so that text cannot forge a turn."""
        return {
            key: self._added_token.sub(rf"\1{_BREAK}", text.encode(errors="replace").decode())
            for key, text in message.items()
        }

    def _render_results(self, results: Sequence[Message], kwargs: Mapping[str, Any]) -> tuple[str, str]:
        """Returns the text that ends a turn with a call, and the text that follows it.

        A template may write a turn differently once it is no longer the last, so only what comes after the
        call's argument is compared.
        """
        history = [_USER, _calling(results[0]["name"])]
        alone = self._template.render(history, self._tools, kwargs)
        whole = self._template.render([*history, *results], self._tools, kwargs, add_generation_prompt=True)
        alone, whole = (text.partition(f"{_PROBE}_value")[2] for text in (alone, whole))
        ending = whole[: _shared_length(alone.rstrip(), whole)]
        return ending, whole[len(ending) :].replace(json.dumps(_BREAK)[1:-1], _BREAK)

    def _json_tags(self, turn: str) -> tuple[str, str, str] | None:
        """Returns the tags around a call and the key of its arguments, if the template writes it as JSON."""
        if not (
            found := re.search(
                rf'(<[^<>]+>)?\s*\{{"name": "{_PROBE}", "(\w+)": \{{.*?\}}\}}\s*(</[^<>]+>)?', turn
            )
        ):
            return None
        opening, key, closing = found.groups("")
        if opening and closing:
            return opening, closing, key
        return ("", "", key) if not turn[: found.start()].strip() and not opening else None

    def _parse_json(self, token_ids: Sequence[int], before: Sequence[int]) -> tuple[Message, list[ToolCall]]:
        assert self._tags
        opening, closing, key = self._tags
        drawn = token_ids[:-1] if token_ids[-1] in self._tokenizer.stop_ids else token_ids
        text, message, calls = self._tokenizer.decode(drawn, special=True), {"role": "assistant"}, []
        is_thinking = self._tokenizer.decode(before[-8:], special=True).rstrip().endswith("<think>")
        if is_thinking or text.lstrip().startswith("<think>"):
            # A call that the model only thinks about is not made.
            if not (thought := _THOUGHT.match(text)):
                return message | {
                    "reasoning_content": text.replace("<think>", "", 1).strip(),
                    "content": "",
                }, []
            message["reasoning_content"], text = thought[1].strip(), text[thought.end() :]
        content, start = "", re.compile(rf"\n?{re.escape(opening)}\s*" if opening else r'\s*(?=\{\s*"name")')
        while found := start.search(text):
            call, length = _read_call(text[found.end() :], key, closing)
            calls.append(call)
            end = found.end() + length
            content, text = content + text[: found.start() if call.arguments is not None else end], text[end:]
        return message | {"content": self._tokenizer.control_tokens.sub("", content + text)}, calls

    def _library_parser(self) -> Any:
        """Returns a tokenizer that can parse the model's turns, by a description of its own or of TRL's."""
        parser = copy(self._tokenizer.hf)
        try:
            if getattr(parser, "response_template", None) is None:
                from trl.chat_template_utils import add_response_schema

                add_response_schema(parser)
        except (ImportError, ValueError):
            raise UserError(
                "The model does not write its tool calls as JSON, and its tokenizer has no "
                "`response_template` to read them by. `pip install trl` supplies one for many models."
            ) from None
        return parser

    def _parse_by_library(
        self, token_ids: Sequence[int], before: Sequence[int]
    ) -> tuple[Message, list[ToolCall]]:
        assert self._parser
        try:
            parsed = self._parser.parse_response(list(token_ids), prefix=list(before), tools=self._tools)
            calls = [_checked(each["function"], "arguments") for each in parsed.pop("tool_calls", ())]
        except (ValueError, TypeError, KeyError, RecursionError):
            return {"role": "assistant", "content": self._tokenizer.decode(token_ids)}, [_MALFORMED]
        return parsed | {
            "content": self._tokenizer.control_tokens.sub("", parsed.get("content") or "")
        }, calls


_USER = {"role": "user", "content": "?"}
_MALFORMED = ToolCall("unknown", None)


def _shared_length(one: str, other: str) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def _calling(name: str) -> Message:
    function = {"name": name, "arguments": {"x": f"{_PROBE}_value"}}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def _read_call(text: str, key: str, closing: str) -> tuple[ToolCall, int]:
    """Reads the call with which `text` begins. Returns it and its length, with its closing tag."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
        if closed := re.compile(rf"\s*{re.escape(closing)}\s*").match(text, end):
            return _checked(value, key), closed.end()
    except (ValueError, RecursionError):
        pass
    return _MALFORMED, text.index(closing) + len(closing) if closing and closing in text else len(text)


def _checked(call: Any, key: str) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        return _MALFORMED
    arguments = call.get(key, {})
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        _require_shallow(arguments)
    except (ValueError, RecursionError):
        arguments = None
    return ToolCall(call["name"], arguments if isinstance(arguments, dict) else None)


def _require_shallow(value: Any, depth: int = 0) -> None:
    """Arguments are copied and logged by functions that recurse, so their nesting is limited."""
    if depth > MAX_NESTING:
        raise ValueError("nested too deeply")
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _require_shallow(each, depth + 1)
