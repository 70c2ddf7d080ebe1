"""Finds the column that plays each role, and reads its cells in the same way from every file format."""

import ast
import difflib
import json
import logging
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from posttrain.core.errors import UserError
from posttrain.core.text import some_of
from posttrain.data.rejected import UnusableRow
from posttrain.tables import MISSING, Row, column_names, lookup

logger = logging.getLogger(__name__)


_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Role:
    """A part that a column can play. The user names its column with `--column ROLE=NAME`."""

    name: str
    usual: tuple[str, ...]
    """The column names that mean this role, best first."""
    fallbacks: tuple[str, ...] = ()
    """These names count only in a table that has none of the usual ones."""


MESSAGES = Role("messages", ("messages", "conversations", "conversation"))
PROMPT = Role("prompt", ("prompt", "question", "problem", "query"), ("instruction", "input", *MESSAGES.usual))
INPUT = Role("input", ("input", "instances.0.input"), ("context",))
SYSTEM = Role("system", ("system", "system_prompt"))
HISTORY = Role("history", ("history",))
TOOLS = Role("tools", ("tools",))
IMAGE = Role("image", ("images", "image"), ("image_path", "img"))
TEMPLATE_KWARGS = Role("chat_template_kwargs", ("chat_template_kwargs",))
CHOICES = Role("choices", ("choices", "options"))
GOLD = Role(
    "answer",
    (
        "reward_model.ground_truth",
        "ground_truth",
        "final_answer",
        "expected_answer",
        "correct_answer",
        "gold_answer",
        "gold",
        "answer",
        "target",
    ),
    ("answers", "reference", "label", "solution"),
)
RESPONSE = Role(
    "response",
    ("response", "completion", "model_response", "model_output", "generation", "generated_text"),
    ("prediction", "output", "responses", "completions"),
)
"""What a model said, for `grade`."""
WRITTEN = ("output", "completion", "response", "instances.0.output")
ANSWER = Role("answer", GOLD.usual, GOLD.fallbacks + WRITTEN)
REPLY = Role("response", WRITTEN, ("chosen", "solution", *GOLD.usual, "answers", "reference", "label"))
"""The text to train on: a worked solution, where a table has both that and the bare answer."""
NAMEABLE_ROLES = (PROMPT, INPUT, REPLY, ANSWER, MESSAGES, SYSTEM, HISTORY, TOOLS, IMAGE, CHOICES)


def expected_names(roles: Sequence[Role], chosen: Mapping[str, str]) -> list[str]:
    return [*chosen.values(), *(name for role in roles for name in role.usual + role.fallbacks)]


class Columns:
    """Judges a table's columns from a `sample` of its first rows. `rows` still yields every row."""

    def __init__(self, source: str, rows: Iterable[Row], chosen: Mapping[str, str]) -> None:
        stream = iter(rows)
        self.source = source
        self.sample = list(islice(stream, _SAMPLE_ROWS))
        self.chosen = chosen
        self.rows = chain(self.sample, stream)

    def has(self, name: str) -> bool:
        return any(lookup(row, name) is not MISSING for row in self.sample)

    def count(self, name: str) -> int:
        return sum(lookup(row, name) not in (MISSING, None) for row in self.sample)

    def has_values(self, name: str) -> bool:
        return self.first_value(name) is not None

    def first_value(self, name: str) -> Any:
        values = (lookup(row, name) for row in self.sample)
        return next((value for value in values if value not in (MISSING, None, "", [])), None)

    def find(self, role: Role, stand_in: Role | None = None, besides: str | None = None) -> str | None:
        """The column that the user named for `role` or else `stand_in`, or the first of the role's names.

        A name whose column is empty gives way to the next, and the column `besides` is passed over.
        """
        if name := self.chosen.get(role.name, self.chosen.get(stand_in.name) if stand_in else None):
            if not self.has(name):
                raise self.missing(name, f"Name one with --column {role.name}=NAME.")
            return name
        taken = (besides, *self.chosen.values())
        present = [name for name in role.usual + role.fallbacks if name not in taken and self.has(name)]
        name, *others = [name for name in present if self.has_values(name)] or present or [""]
        for other in others:
            if other in role.usual and any(lookup(row, other) != lookup(row, name) for row in self.sample):
                logger.warning(
                    f"{self.source}: both {name!r} and {other!r} could be the {role.name}; using {name!r}. "
                    f"Choose with --column {role.name}=NAME."
                )
        return name or None

    def require(self, role: Role) -> str:
        if name := self.find(role):
            return name
        taken = "".join(
            f"{name!r} is given as the {other}. " for other, name in self.chosen.items() if name in role.usual
        )
        raise UserError(
            f"{self.source} has no {role.name} column. {taken}{self._listing()} "
            f"Name one with --column {role.name}=NAME."
        )

    def missing(self, name: str, advice: str) -> UserError:
        close = difflib.get_close_matches(name, column_names(self.sample), n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        return UserError(f"{self.source} has no column {name!r}.{guess} {self._listing()} {advice}")

    def _listing(self) -> str:
        names = [repr(name[:60]) for name in column_names(self.sample)]
        return f"Its columns are: {some_of(names, ', ', 40) or 'none'}."


# Spreadsheets and word processors set numbers with a true minus sign and no-break spaces.
_TYPESET_NUMBER = re.compile(r"[-−]?(\d+|\d{1,3}([\xa0\u202f]\d{3})+)(\.\d+)?")
_WHOLE_WITH_POINT = re.compile(r"-?(0|[1-9]\d*)\.0+", re.ASCII)
_WITH_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d?", re.ASCII)
FAILED_CELL = re.compile(r"nan|NaN|NAN|(?i:#n/a|#(div/0|value|ref|num|null)!|#name\?)")
_PLACEHOLDER = re.compile(rf"{FAILED_CELL.pattern}|(?i:null|n/a)")
# In JSON, the undoubled backslash of \frac, \boxed, \times or \text makes a control character.
_EATEN_BACKSLASH = re.compile(r"[\x08\x0c][a-z]|\t(imes|ext|heta)")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_PRINTED_LIST_OF_ONE = re.compile(r"""\s*\[\s*("[^"]*"|'[^']*')\s*\]\s*""")


def is_absent(value: Any) -> bool:
    return value is None or value is MISSING or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    return is_absent(value) or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any) -> str:
    """Text is returned exactly as written. Any other value is spelled as JSON spells it."""
    if is_absent(value):
        return ""
    if isinstance(value, dict | list | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    elif isinstance(value, float | Decimal):
        value = _plain_number(Decimal(str(value)))
    text = str(value)
    if not text.isascii() and _HALF_CHARACTER.search(text):
        raise UnusableRow("text that is not valid Unicode")
    return text


def tidied(text: str) -> str:
    """Evens out line ends, spaces and accents, and strips the spaces at either end."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\xa0", " ")).strip(" \t\0")


def as_answer(value: Any) -> str:
    """A gold answer for grading, with one spelling for 18, 18.0, "18.0" and ["18"]."""
    if isinstance(value, str) and _PRINTED_LIST_OF_ONE.fullmatch(value):
        value = parse_printed(value)
    while isinstance(value, list) and len(value) <= 1 and not any(isinstance(each, dict) for each in value):
        value = value[0] if value else None
    if _holds_alternatives(value):
        raise UnusableRow("the answer holds several values; pick one with --column answer=NAME.FIELD")
    if isinstance(value, str) and _EATEN_BACKSLASH.search(value):
        raise UnusableRow("the answer has LaTeX whose backslash was not doubled in JSON")
    if isinstance(value, str) and _TYPESET_NUMBER.fullmatch(value.strip()):
        value = unicodedata.normalize("NFKC", value).replace("−", "-").replace(" ", "")
    text = tidied(str(value) if isinstance(value, bool) else as_text(value)).strip()
    if not text:
        raise UnusableRow("empty answer")
    if _PLACEHOLDER.fullmatch(text):
        raise UnusableRow(f"the answer is the placeholder {text}")
    if _WHOLE_WITH_POINT.fullmatch(text) or _WITH_EXPONENT.fullmatch(text):
        return _plain_number(Decimal(text))
    return text


def _holds_alternatives(value: Any) -> bool:
    """A list of plain values, or SQuAD's and TriviaQA's objects, could be one answer or any of several."""
    if isinstance(value, dict):
        return isinstance(value.get("text") or value.get("aliases"), list)
    return isinstance(value, list) and not any(isinstance(each, dict) for each in value)


def without_nulls(value: Any) -> Any:
    """Undoes Parquet's padding, which gives every object of a column all the fields that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def as_list(value: Any) -> list[Any]:
    """Reads a cell as a list. It may hold a list, a list printed as text, or a lone value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_printed(value)
    if isinstance(value, list):
        return value
    return [] if is_absent(value) or value == "" else [value]


def parse_printed(text: str) -> Any:
    """Parses a value that was printed as JSON or by Python. Any other text is returned as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("error")  # an undoubled backslash is no Python literal
        return json.loads(json.dumps(ast.literal_eval(text.strip())))  # only what JSON could have held
    return text


def _plain_number(number: Decimal) -> str:
    text = format(number, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
