"""Finds the assistant's turns in any chat template, and what of a row the template leaves out.

A chat template is a program that we cannot read, so it is questioned by rendering. An assistant turn is
what the template adds, after its generation prompt, when that turn is the last.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from posttrain.core.errors import UserError
from posttrain.data import UnusableRow
from posttrain.data.messages import IMAGE_MARK, REASONING_FIELDS, Message, images_in, is_trained, text_of
from posttrain.model.tokenizer import Tokenizer

MARKER = "\ufdd1"  # Unicode reserves it for programs' own use, so no text or template holds it.
RESERVED_KWARGS = {
    *("self", "conversation", "messages", "tools", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "return_assistant_tokens_mask", "return_dict", "return_tensors"),
}
_THINKING_IS_OFF = (
    "the reasoning is not trained on, as the template switches thinking off (see --template-kwargs)"
)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_EMPTY_THOUGHT = re.compile(r"^\s*(<think>)?\s*</think>\s*")


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


@dataclass
class Draft:
    """The text of one training sequence, as parts that each say whether they are trained on."""

    parts: list[tuple[str, bool]] = field(default_factory=list)
    messages: Sequence[Message] = ()
    """The messages that the text shows, which are kept for their images."""
    start_ids: Sequence[int] = ()
    is_ended: bool = False

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)


class Rendering:
    """One row's messages, tools and options, with its text escaped, on their way through a template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        jinja: str | None,
        today: date,
        messages: list[Message],
        tools: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """With no `jinja`, the tokenizer's own template is used."""
        source = jinja or tokenizer.hf.get_chat_template(tools=list(tools) or None)
        # transformers lets no caller replace its clock, so the day is written into the template.
        self._source = _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), source)
        self._tokenizer = tokenizer
        self.escape = tokenizer.escaped
        self.messages: list[Message] = self.escape(messages)
        self._tools, self._kwargs = self.escape(list(tools)), self.escape(kwargs)
        self.notes = [
            f"the template has no use for the option {name[:40]!r}"
            for name in self._kwargs
            if name not in self._source
        ]
        self.also_shown = ""

    def render(self, messages: Sequence[Message], **options: bool) -> str:
        settings = {**self._kwargs, **options, "tools": self._tools or None, "chat_template": self._source}
        refusals = []
        for spelling in _spellings(messages):
            try:
                return self._tokenizer.render(spelling, **settings)
            except UserError as error:
                refusals.append(str(error).rstrip("."))
        raise UnusableRow(refusals[0][0].lower() + refusals[0][1:])

    def drafts(self) -> list[Draft]:
        """Returns the row as one sequence, or as several if the template rewrites earlier turns."""
        drafts: list[Draft] = []
        roles = [each["role"] for each in self.messages]
        trained = [at for at, message in enumerate(self.messages) if is_trained(message)]
        for at in trained:
            try:
                prompt = self.render(self.messages[:at], add_generation_prompt=True)
            except UnusableRow:
                if "user" in roles[:at]:
                    raise
                self.notes.append("an assistant turn comes before any user turn, and is only context")
                continue
            turn, is_ended = self._turn(self.messages[:at], self.messages[at], prompt)
            if not drafts or not prompt.startswith(drafts[-1].text):
                drafts.append(Draft())
            draft = drafts[-1]
            draft.parts += [(prompt[len(draft.text) :], False), (turn, True)]
            draft.messages, draft.is_ended = self.messages[: at + 1], is_ended
        if trained and trained[-1] < len(self.messages) - 1:
            self.notes.append("the turns after the last reply that is trained on are left out")
            self.messages = self.messages[: trained[-1] + 1]
        return drafts

    def turn_ending(self, history: Sequence[Message]) -> tuple[str, str]:
        """Returns what follows an assistant's words, split after the token that ends the turn."""
        after = self.render([*history, {"role": "assistant", "content": MARKER}]).rpartition(MARKER)[2]
        return self._split_ending(after)

    def _split_ending(self, after: str) -> tuple[str, str]:
        """Of several control tokens in a row, the turn runs through the first that stops the sampler."""
        at, ends = len(after) - len(after.lstrip()), []
        while match := self._tokenizer.control_tokens.match(after, at):
            ends.append(at := match.end())
            if self._tokenizer.hf.convert_tokens_to_ids(match[0]) in self._tokenizer.stop_ids:
                return after[:at], after[at:]
        return (after[: ends[0]], after[ends[0] :]) if ends else ("", after)

    def _turn(self, history: list[Message], message: Message, prompt: str) -> tuple[str, bool]:
        """The text that the model should produce after `prompt`, and whether a token of it ends the turn.

        The template renders a marker in place of the words, so that it cannot trim or cut them.
        """
        words, reasoning, written_thought = _words_and_reasoning(message)
        calls = message.get("tool_calls", [])
        marked = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if not images_in([message]):
            marked["content"] = MARKER if words or not calls else ""
        with_reasoning = marked | {"reasoning_content": reasoning}  # transformers adds its other names
        turn, forced = self._added(history, with_reasoning if reasoning else marked, prompt)

        is_open = opens_thought(prompt)
        is_closed = prompt.rstrip().endswith("</think>")
        cannot_think = not is_open and (is_closed or (forced and reasoning in turn))
        if reasoning and cannot_think:
            turn, _ = self._added(history, marked, prompt)
            self.notes.append(_THINKING_IS_OFF)
        elif reasoning and reasoning not in turn and (written_thought or "<think>" in self._source):
            thought = written_thought or f"<think>\n{reasoning}\n</think>\n\n"
            turn = _EMPTY_THOUGHT.sub("", turn)
            opens_with_words = turn.lstrip().startswith(MARKER)
            turn = turn.replace(MARKER, thought + MARKER) if opens_with_words else thought + turn
        if is_open:
            turn = re.sub(r"^\s*<think>\n?", "", turn)
            turn = turn if "</think>" in turn else "\n</think>\n\n" + turn

        if not all(call["function"]["name"] in turn for call in calls):
            raise UnusableRow("the template does not show tool calls")
        if not calls and MARKER not in turn and not images_in([message]):
            raise UnusableRow("the template does not show an assistant turn")
        is_plain_reply = turn.count(MARKER) == 1 and not calls
        ending, rest = (
            self._split_ending(turn.partition(MARKER)[2]) if is_plain_reply else self.turn_ending(history)
        )
        turn = turn.removesuffix(rest)
        *_, last_control, after_it = ["", *self._tokenizer.control_tokens.split(turn)]
        is_ended = bool(ending or calls) and bool(last_control) and not after_it.strip()
        return (turn.rstrip() if is_ended else turn).replace(MARKER, words), is_ended

    def _added(self, history: list[Message], message: Message, prompt: str) -> tuple[str, str]:
        """What a last assistant turn adds to `prompt`, and any end of `prompt` that its rendering lacks."""
        whole = self.render([*history, message])
        if whole.startswith(prompt):
            return whole[len(prompt) :], ""
        # The two may also differ in their history, so they are compared from the end of the turn before.
        *earlier, last = history
        flagged = [*earlier, last | {"content": text_of(last) + MARKER * 2}]
        prompt = self.render(flagged, add_generation_prompt=True).rpartition(MARKER * 2)[2]
        _, found, whole = self.render([*flagged, message]).partition(MARKER * 2)
        if not found:
            raise UnusableRow(f"the template does not show a {last['role'][:20]} turn")
        shared = next(
            (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)
        )
        if (tag := prompt.rfind("<", 0, shared)) > prompt.rfind(">", 0, shared):
            shared = tag
        return whole[shared:], prompt[shared:].strip()

    def losses(self, text: str) -> list[str]:
        """Notes on each part of the row that is missing from its rendered `text`."""
        text += self.also_shown
        notes = list(self.notes)

        def is_shown(value: Any) -> bool:
            if isinstance(value, Mapping):
                return all(map(is_shown, value.values()))
            if isinstance(value, list):
                return all(map(is_shown, value))
            if not isinstance(value, str) or value in text:
                return True
            return any(json.dumps(value, ensure_ascii=only)[1:-1] in text for only in (False, True))

        functions = [tool.get("function", tool) for tool in self._tools]
        if not is_shown([[each.get("name"), each.get("description")] for each in functions]):
            notes.append("the template does not show the tools")
        for message in self.messages:
            role = message["role"][:20]
            words, reasoning, _ = _words_and_reasoning(message)
            pieces = words.split(IMAGE_MARK) if images_in([message]) else [words]
            if not is_shown([piece.strip() for piece in pieces]):
                notes.append(f"the template does not show the text of a turn by the {role}")
            elif not is_shown(pieces):
                notes.append(f"the template trims the spaces around a turn by the {role}")
            if not is_shown(reasoning) and _THINKING_IS_OFF not in notes:
                notes.append("the template does not show an assistant's reasoning")
            if not is_shown([call["function"] for call in message.get("tool_calls", ())]):
                notes.append("the template does not show all of a tool call")
            for key in message.keys() - {"role", "content", "tool_calls", "tool_call_id", *REASONING_FIELDS}:
                if key != "weight" and not (isinstance(message[key], str) and is_shown(message[key])):
                    notes.append(f"the template does not show a message's {key[:40]!r}")
        return notes


def _words_and_reasoning(message: Message) -> tuple[str, str, str]:
    """Returns the reply, its reasoning, and that reasoning with its tags if it opens the content."""
    content = text_of(message)
    if message["role"] != "assistant":
        return content, "", ""
    if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
        return content, str(reasoning).strip(), ""
    if thought := _THOUGHT.match(content):
        words = content[thought.end() :].lstrip("\n")
        if thought[1].strip():
            return words, thought[1].strip(), content[: len(content) - len(words)]
    return content, "", ""


def _spellings(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """A few templates take a tool call only with its arguments as JSON text."""
    yield messages
    if any("tool_calls" in each for each in messages):
        yield [_with_json_arguments(each) if "tool_calls" in each else each for each in messages]


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}
