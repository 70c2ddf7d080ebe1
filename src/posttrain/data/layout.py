"""Tells a table's layout, such as Alpaca or ShareGPT, from its first rows, and takes any row apart."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from posttrain.core.files import expanded
from posttrain.data import builtin, gym
from posttrain.data.columns import (
    ANSWER,
    FAILED_CELL,
    GOLD,
    HISTORY,
    IMAGE,
    INPUT,
    MESSAGES,
    NAMEABLE_ROLES,
    PROMPT,
    REPLY,
    RESPONSE,
    SYSTEM,
    TEMPLATE_KWARGS,
    TOOLS,
    WRITTEN,
    Columns,
    Role,
    as_answer,
    as_list,
    as_text,
    expected_names,
    is_empty,
    parse_printed,
    tidied,
    without_nulls,
)
from posttrain.data.messages import (
    SPEAKERS,
    Message,
    as_messages,
    as_text_or_messages,
    images_in,
    place_images,
    text_of,
)
from posttrain.data.prompts import ChoiceReader, PromptFormat, PromptReader
from posttrain.data.rejected import UnusableRow
from posttrain.tables import Row, Split, fold, lookup, parse_roles, read_rows

logger = logging.getLogger(__name__)


_ROLES_NAMED = 5
_RATING_COLUMNS = ("label", "kto_tag")
RATED_BAD = "its reply is labelled as a bad one"
# Only `_as_first_release` needs these two.
_RESPELLED_NUMBER = re.compile(r"[-−]?(\d+|\d{1,3}( \d{3})+)(\.\d+)?|-?\d(\.\d+)?[eE][-+]\d\d?")
_NEVER_TIDIED = ("tool_calls", "reasoning_content", "reasoning", "thinking", "name")


@dataclass(frozen=True)
class Reading:
    """How to read a source, beyond what its columns tell."""

    columns: Sequence[str] = ()  # each as ROLE=NAME
    prompt_format: str | None = None
    image_folder: str | None = None
    encoding: str | None = None
    as_first_release: bool = False
    """Read as version 0.1.0 did, to recognise the data of a folder that it wrote."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        get = settings.get
        return cls(get("column", ()), get("prompt_format"), get("image_folder"), get("encoding"))


@dataclass(frozen=True)
class ParsedRow:
    """The parts of one row, from which a `Problem` or a `Conversation` is made."""

    prompt: str | list[Message]
    """The text, or the messages up to and including the last user turn."""
    later: list[Message]
    """The turns after it, if the row is a chat."""
    tools: list[Any]
    choices: tuple[str, ...]
    reply: Any
    """The value of the reply's or the answer's column."""
    template_kwargs: dict[str, Any]
    rated_bad: bool
    unused_columns: tuple[str, ...]
    """The columns that hold something in this row and play no part in it."""


class Layout:
    def __init__(
        self,
        source: str,
        split: Split,
        reading: Reading,
        reply: Role,
        *,
        or_graded: bool = False,
        rows: Iterable[Row] | None = None,
    ) -> None:
        """`reply` is the role that the caller wants beside the prompt: a gold answer, or text to train on.

        With `or_graded`, a file for `grade` is read too. It has no prompts, so its responses stand in.
        A caller that has read the source itself gives its `rows`.
        """
        chosen = parse_roles(reading.columns, [role.name for role in NAMEABLE_ROLES])
        template = None if reading.prompt_format is None else PromptFormat(reading.prompt_format)
        self.defaults: Mapping[str, object] = {}
        if source.startswith("builtin:"):
            rows = builtin.read_builtin(source, split)
            if source.startswith("builtin:arithmetic"):
                template, self.defaults = (
                    template or PromptFormat(builtin.PROMPT_FORMAT),
                    {**builtin.DEFAULTS},
                )
        elif source.startswith("gym:"):
            rows, self.defaults = gym.read_gym(source, split), gym.DEFAULTS
        elif rows is None:
            names = expected_names((PROMPT, MESSAGES, reply), chosen)
            names += template.fields if template else ()
            rows = read_rows(source, split=split, expected=names, encoding=reading.encoding)

        self.as_first_release = reading.as_first_release
        self.table = table = Columns(source, rows, chosen)
        if or_graded and not (chosen or template):
            table.chosen = _graded_columns(table)
        self.formatted = template is not None
        self._rating = None if self.as_first_release else _rating_column(table, template)
        stand_in = RESPONSE if reply is ANSWER else ANSWER
        self.reply_column = table.find(reply, stand_in, besides=self._rating)
        self._prompts = PromptReader(table, template, self._chat_column())
        self.choices = ChoiceReader(table, self.reply_column)
        self._system, self._history, self._tools, self._image, self._template_kwargs = map(
            table.find, (SYSTEM, HISTORY, TOOLS, IMAGE, TEMPLATE_KWARGS)
        )
        used = (
            *self._prompts.fields.values(),
            *self.choices.columns,
            *(self._prompts.input_column, self.reply_column, self._rating, self._system, self._history),
            *(self._tools, self._image, self._template_kwargs),
        )
        self._used = {fold(part) for name in used if name for part in (name, name.partition(".")[0])}
        self._image_folders = [expanded(reading.image_folder)] if reading.image_folder else []
        self._warned_of_instances = False
        self._speakers = set(SPEAKERS)
        first = self._prompts.column and table.first_value(self._prompts.column)
        self.is_chat = isinstance(first, list) or self._starts_with_chat()
        if not self.is_chat and isinstance(first, str) and first.lstrip().startswith('[{"role"'):
            logger.warning(
                "%s: the prompts are strings, so they are text. If they are chats, add --column messages=%s.",
                *(source, self._prompts.column),
            )
        self._is_sharegpt = self.is_chat and any(key in str(first)[:2000] for key in ("'from':", '"from":'))
        if self.reply_column and fold(self.reply_column) in map(fold, self._prompts.fields.values()):
            logger.warning("%s: the prompts include the answer column, %r.", source, self.reply_column)

    @property
    def name(self) -> str:
        known = {
            "verl": self.reply_column == "reward_model.ground_truth",
            "self-instruct": self.reply_column == "instances.0.output",
            "alpaca": (self._prompts.column, self.reply_column) == ("instruction", "output"),
            "sharegpt": self._is_sharegpt,
            "messages": self.is_chat and not self.reply_column,
        }
        columns = "/".join(filter(None, ("+".join(self._prompts.fields.values()), self.reply_column)))
        return next((name for name, fits in known.items() if fits), columns)

    def read(self, row: Row) -> ParsedRow:
        if self.as_first_release:
            row = _as_first_release(row, self.reply_column, self._tools)
        elif row.storage == "arrow":
            nulls = {name: None for name, value in row.values.items() if value is None}
            row = replace(row, values=without_nulls(row.values) | nulls)
        self._warn_of_instances(row)
        choices = self.choices.read(row)
        prompt, later = self._prompts.read(row, choices)
        turns = as_messages(prompt)
        system = as_text(lookup(row, self._system)) if self._system else ""
        has_system = turns[0]["role"] == "system"
        opening = [{"role": "system", "content": system}] if system.strip() and not has_system else []
        opening += self._earlier_turns(row)
        images = [each for each in as_list(lookup(row, self._image)) if each] if self._image else None
        if opening or images is not None or images_in(turns + later):
            folders = [*self._image_folders, row.file.parent if row.file else Path()]
            turns = place_images(opening + turns + later, images, folders)
            asked = len(turns) - len(later)
            if opening or images_in(turns):
                prompt, later = turns[:asked], turns[asked:]
        self._check_turns(as_messages(prompt) + later, row)

        filled = (name for name, value in row.values.items() if not is_empty(value))
        unused = [name for name in filled if fold(name) not in self._used]
        if self._system and has_system and system.strip() and system != text_of(turns[0]):
            unused.append(self._system)
        reply = lookup(row, self.reply_column) if self.reply_column else None
        if self.reply_column and later and not is_empty(reply):
            unused.append(self.reply_column)
        return ParsedRow(
            prompt,
            later,
            tools=_read_tools(lookup(row, self._tools)) if self._tools else [],
            choices=choices,
            reply=reply,
            template_kwargs=self._read_template_kwargs(row),
            rated_bad=self._rating is not None and _as_rating(lookup(row, self._rating)) is False,
            unused_columns=tuple(unused),
        )

    def _starts_with_chat(self) -> bool:
        for row in self.table.sample:
            try:
                if cell := self._prompts.cell(row):
                    return not isinstance(cell, str)
            except UnusableRow:
                continue
        return False

    def _read_template_kwargs(self, row: Row) -> dict[str, Any]:
        value = lookup(row, self._template_kwargs) if self._template_kwargs else None
        if is_empty(value) or self.as_first_release:
            return {}
        value = parse_printed(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise UnusableRow("chat_template_kwargs is not a JSON object")
        return value

    def _chat_column(self) -> str | None:
        """A whole chat wins over a prompt column that has no reply beside it, as in UltraChat."""
        chosen = self.table.chosen
        if MESSAGES.name in chosen or not (PROMPT.name in chosen or self.reply_column):
            return self.table.find(MESSAGES)
        chats = self.table.find(MESSAGES)
        if chats and not chosen and self.table.count(chats) > 2 * self.table.count(self.reply_column or ""):
            self.reply_column = None  # it is only in stray rows of another layout
            return chats
        return None

    def _earlier_turns(self, row: Row) -> list[Message]:
        turns: list[Message] = []
        for earlier in as_list(lookup(row, self._history)) if self._history else ():
            if isinstance(earlier, dict):
                turns += as_messages(as_text_or_messages(earlier))
            elif isinstance(earlier, list) and len(earlier) == 2:
                pair = zip(("user", "assistant"), earlier, strict=True)
                turns += [{"role": role, "content": as_text(text)} for role, text in pair]
            else:
                raise UnusableRow("the history is not a list of [prompt, response] pairs")
        return turns

    def _check_turns(self, turns: list[Message], row: Row) -> None:
        """A misspelt role would keep a reply from being trained on, but some templates have their own."""
        for turn in turns:
            if turn["role"] == "user" and not text_of(turn).strip():
                raise UnusableRow("an empty user turn")
            if turn["role"] not in self._speakers and len(self._speakers) < len(SPEAKERS) + _ROLES_NAMED:
                self._speakers.add(turn["role"])
                logger.warning(
                    "%s: the role %.40r is not user, assistant, system or tool. Such turns go to the chat "
                    "template as they are, and are not trained on.",
                    *(row.where, turn["role"]),
                )

    def _warn_of_instances(self, row: Row) -> None:
        if self._warned_of_instances or self.reply_column != "instances.0.output":
            return
        if len(as_list(lookup(row, "instances"))) > 1:
            self._warned_of_instances = True
            logger.warning("%s has several instances. Only the first is read, here and later.", row.where)


def _read_tools(value: Any) -> list[Any]:
    """Each tool's schema as an object, though it may have been saved as JSON text."""
    tools = [parse_printed(each) if isinstance(each, str) else each for each in as_list(value)]
    if not all(isinstance(each, dict) and isinstance(each.get("function", {}), dict) for each in tools):
        raise UnusableRow("the tools are not a list of JSON schemas")
    return tools


def _as_rating(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).lower()) if isinstance(value, bool | str) else None


def _rating_column(table: Columns, prompt_format: PromptFormat | None) -> str | None:
    """A true-or-false label beside a reply rates that reply, as in KTO's data. With none, it is an answer."""
    in_prompt = {fold(name) for name in prompt_format.fields} if prompt_format else set()
    in_prompt |= {fold(table.chosen.get(role.name, "")) for role in (PROMPT, INPUT)}
    chats = [table.chosen.get(MESSAGES.name), *MESSAGES.usual]
    has_reply = any(
        name and fold(name) not in in_prompt and table.has_values(name)
        for name in (*WRITTEN, table.chosen.get(REPLY.name))
    ) or any(name and _ends_with_reply(table.first_value(name)) for name in chats)
    for name in _RATING_COLUMNS:
        is_free = name not in in_prompt and name not in table.chosen.values()
        if has_reply and is_free and _as_rating(table.first_value(name)) is not None:
            return name
    return None


def _ends_with_reply(chat: Any) -> bool:
    try:
        messages = as_text_or_messages(chat, flattened=True)
    except UnusableRow:
        return False
    return bool(messages) and not isinstance(messages, str) and messages[-1]["role"] == "assistant"


def _graded_columns(table: Columns) -> dict[str, str]:
    """In a file for `grade`, which has no prompts, lets the responses play the role of the prompts."""
    if any(map(table.has, expected_names([PROMPT], {}))):
        return {}
    response, answer = table.find(RESPONSE), table.find(GOLD)
    return {PROMPT.name: response, REPLY.name: answer} if response and answer else {}


def _as_first_release(row: Row, reply_column: str | None, tools_column: str | None) -> Row:
    """Tidies a row as version 0.1.0 did before it took the digests that its run folders hold.

    A run of that version can then tell whether its data has changed, though rows are now read as written.
    """
    values = {}
    for name, value in row.values.items():
        if fold(name) != fold(tools_column or ""):
            value = _tidied_inside(value)
        if fold(name) == fold(reply_column or ""):
            value = _respelled(value)
        values[name] = value
    return replace(row, values=values, storage="cells")  # Any string that held messages was a chat.


def _tidied_inside(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: each if key in _NEVER_TIDIED else _tidied_inside(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_tidied_inside(each) for each in value]
    return tidied(value) if isinstance(value, str) else value


def _respelled(reply: Any) -> Any:
    if isinstance(reply, bool):
        return str(reply)
    if isinstance(reply, dict) and "role" not in reply:
        raise UnusableRow("an object where text should be")
    if not isinstance(reply, str):
        return reply
    if FAILED_CELL.fullmatch(reply.lower()) or re.match(r'\s*\[\s*\{\s*"(value|from)"\s*:', reply):
        raise UnusableRow("a placeholder, or JSON that was taken for a broken chat")
    return as_answer(reply) if _RESPELLED_NUMBER.fullmatch(reply) else reply
