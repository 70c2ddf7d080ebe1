"""The one reader of examples: tells a table's layout from its first rows, and reads any row of it."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from posttrain.core.paths import expanded
from posttrain.data import roles
from posttrain.data.builtin import find_builtin
from posttrain.data.choices import ChoiceReader
from posttrain.data.illustrate import illustrate
from posttrain.data.messages import SPEAKERS, Message, as_messages, as_text_or_messages, pictures_in, text_of
from posttrain.data.prompt_format import PromptFormat
from posttrain.data.prompts import PromptReader
from posttrain.data.rejected import UnusableRow
from posttrain.data.roles import Columns, Role
from posttrain.data.values import as_list, as_text
from posttrain.tables import Row, Split, fold, lookup, parse_roles, read_rows

logger = logging.getLogger(__name__)

_ROLES_NAMED = 5


@dataclass(frozen=True)
class Reading:
    """How to read a source, beyond what its columns tell."""

    columns: Sequence[str] = ()
    """`ROLE=NAME` strings."""
    prompt_format: str | None = None
    image_folder: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(settings.get("column", ()), settings.get("prompt_format"), settings.get("image_folder"))


@dataclass(frozen=True)
class Exchange:
    prompt: str | list[Message]
    """Up to and including the last user turn."""
    later: list[Message]
    """The turns after it, if the row is a chat."""
    tools: list[Any]
    choices: tuple[str, ...]


class Layout:
    def __init__(
        self, source: str, split: Split, reading: Reading, reply: Role, *, or_graded: bool = False
    ) -> None:
        """`reply` is the role that the caller wants beside the prompt: a gold answer, or text to train on.

        With `or_graded`, a file for `grade` is read too. It has no prompts, so its responses stand in.
        """
        chosen = parse_roles(reading.columns, [role.name for role in roles.OF_EXAMPLES])
        template = None if reading.prompt_format is None else PromptFormat(reading.prompt_format)
        self.defaults: Mapping[str, object] = {}
        rows: Iterable[Row]
        if found := find_builtin(source, split):
            builtin, split = found
            rows = (Row(values, f"{source} row {n}") for n, values in enumerate(builtin.generate(split), 1))
            template, self.defaults = template or PromptFormat(builtin.prompt_format), dict(builtin.defaults)
        else:
            names = roles.expected_names((roles.PROMPT, roles.MESSAGES, reply), chosen)
            rows = read_rows(source, split=split, expected=[*names, *(template.fields if template else ())])

        self.table = table = Columns(source, rows, chosen)
        if or_graded and not (chosen or template):
            table.chosen = _graded_columns(table)
        self.formatted = template is not None
        self.reply_column = table.find(
            reply, stand_in=roles.RESPONSE if reply is roles.ANSWER else roles.ANSWER
        )
        self._prompts = PromptReader(table, template, self._chat_column())
        self.choices = ChoiceReader(table, self.reply_column)
        self._system, self._history, self._tools, self._image = map(
            table.find, (roles.SYSTEM, roles.HISTORY, roles.TOOLS, roles.IMAGE)
        )
        self._image_folders = [expanded(reading.image_folder)] if reading.image_folder else []
        self._warned_of_instances = False
        self._speakers = set(SPEAKERS)
        first = self._prompts.column and table.first_value(self._prompts.column)
        self.is_chat = isinstance(first, list) or (isinstance(first, str) and first.lstrip().startswith("[{"))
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

    def read(self, row: Row) -> Exchange:
        self._warn_of_instances(row)
        choices = self.choices.read(row)
        prompt, later = self._prompts.read(row, choices)
        turns = as_messages(prompt)
        opening = self._opening(row, has_system=turns[0]["role"] == "system")
        images = [each for each in as_list(lookup(row, self._image)) if each] if self._image else None
        if opening or images is not None or pictures_in(turns + later):
            folders = [*self._image_folders, row.file.parent if row.file else Path()]
            turns = illustrate(opening + turns + later, images, folders)
            asked = len(turns) - len(later)
            if opening or pictures_in(turns):
                prompt, later = turns[:asked], turns[asked:]
        self._check_turns(as_messages(prompt) + later, row)
        return Exchange(prompt, later, as_list(lookup(row, self._tools)) if self._tools else [], choices)

    def _chat_column(self) -> str | None:
        """A whole chat wins over a prompt column that has no reply beside it, as in UltraChat."""
        chosen = self.table.chosen
        if roles.MESSAGES.name in chosen or not (roles.PROMPT.name in chosen or self.reply_column):
            return self.table.find(roles.MESSAGES)
        chats = self.table.find(roles.MESSAGES)
        if chats and not chosen and self.table.count(chats) > 2 * self.table.count(self.reply_column or ""):
            self.reply_column = None  # it is only in stray rows of another layout
            return chats
        return None

    def _opening(self, row: Row, has_system: bool) -> list[Message]:
        system = as_text(lookup(row, self._system)) if self._system and not has_system else ""
        turns = [{"role": "system", "content": system}] if system else []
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


def _graded_columns(table: Columns) -> dict[str, str]:
    if any(map(table.has, roles.expected_names([roles.PROMPT], {}))):
        return {}
    response, answer = table.find(roles.RESPONSE), table.find(roles.GOLD)
    return {roles.PROMPT.name: response, roles.REPLY.name: answer} if response and answer else {}
