"""Which column plays which role: the one that the user named, or the first of the usual names."""

import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from posttrain.core.errors import UserError
from posttrain.core.words import some_of
from posttrain.tables import MISSING, Row, column_names, lookup

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Role:
    name: str
    usual: tuple[str, ...]
    """Column names that mean this role, best first."""
    fallbacks: tuple[str, ...] = ()
    """Names that mean it only in a table that has none of the usual ones."""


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
OF_EXAMPLES = (PROMPT, INPUT, REPLY, ANSWER, MESSAGES, SYSTEM, HISTORY, TOOLS, IMAGE, CHOICES)


def expected_names(roles: Sequence[Role], chosen: Mapping[str, str]) -> list[str]:
    return [*chosen.values(), *(name for role in roles for name in role.usual + role.fallbacks)]


class Columns:
    """The columns of a table, judged from its first rows; `rows` still yields all of them."""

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
        """A column that the user named for `stand_in` serves, if they named none for `role`.

        Of the usual names, one whose column is empty gives way to the next, and `besides` is passed over.
        """
        if name := self.chosen.get(role.name) or (stand_in and self.chosen.get(stand_in.name)):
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
        raise UserError(
            f"{self.source} has no {role.name} column. {self._listing()} "
            f"Name one with --column {role.name}=NAME."
        )

    def missing(self, name: str, advice: str) -> UserError:
        close = difflib.get_close_matches(name, column_names(self.sample), n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        return UserError(f"{self.source} has no column {name!r}.{guess} {self._listing()} {advice}")

    def _listing(self) -> str:
        names = [repr(name[:60]) for name in column_names(self.sample)]
        return f"Its columns are: {some_of(names, ', ', 40) or 'none'}."
