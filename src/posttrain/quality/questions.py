"""What a judge is asked about an instruction, and how its reply is read. An unreadable reply is None."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_NUMBER = r"[\s*\"]*(10|[1-9])(?:\s*(?:/|out of)\s*10)?"
_ALONE = re.compile(_NUMBER + r"[\s*\".]*")
_LABEL = r"(?:difficulty|rating|score)(?:\s*\([^)]{0,20}\))?[*\"\s]{0,9}(?::|is\b)"
_LABELLED = re.compile(_LABEL + _NUMBER + r"(?![\d/]|[.,]\d|\s*(?:-|–|to|or)\s*\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    wording: str
    opening: str
    """Put in a local judge's mouth, since a small one keeps to no format by itself."""
    stop: tuple[str, ...]
    max_new_tokens: int
    parse: Callable[[str], dict[str, Any]]

    def about(self, instruction: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"<request>\n{instruction}\n</request>\n\n{self.wording}"}]

    def read(self, reply: str) -> dict[str, Any]:
        return self.parse(reply.rpartition("</think>")[2].strip())


def _difficulty(reply: str) -> dict[str, Any]:
    ratings = [alone[1]] if (alone := _ALONE.fullmatch(reply)) else _LABELLED.findall(reply)
    return {"difficulty": int(ratings[-1]) if ratings else None}


def _tags(reply: str) -> dict[str, Any]:
    try:
        listed, _ = json.JSONDecoder().raw_decode(reply, reply.index("["))
    except (ValueError, RecursionError):
        return {"instag": None}
    names: list[Any] = [each.get("tag") if isinstance(each, dict) else each for each in listed]
    if not all(isinstance(name, str) and name.strip() for name in names):
        return {"instag": None}
    tags = sorted({" ".join(name.lower().split()) for name in names})
    return {"instag": len(tags), "tags": tags}


QUESTIONS = {
    "difficulty": Question(
        "Do not answer the request above. Rate how much knowledge and reasoning a good answer would take, "
        "as a whole number from 1 (anyone could answer at once) to 10 (an expert would struggle). "
        "Reply with only the word Difficulty, a colon and your number.",
        opening="Difficulty: ",
        stop=("\n",),
        max_new_tokens=5,
        parse=_difficulty,
    ),
    "instag": Question(
        "Do not answer the request above. Give one tag, of one to three words, for each distinct thing "
        "that it asks for. Reply with only a JSON list of strings.",
        opening='["',
        stop=(),
        max_new_tokens=96,
        parse=_tags,
    ),
}
