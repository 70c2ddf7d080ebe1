"""Finding the one answer that a response commits to.

The search knows what kind of answer is wanted but never its value, so mentioning more values cannot raise
the chance of a reward. Candidates offered side by side come back as a list, which matches no single answer.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise, zip_longest

from posttrain.rewards.notation import Mark, boxes, tidy, trim
from posttrain.rewards.plain import read_number
from posttrain.rewards.sentences import ALTERNATIVE, bold_numbers, numbers

Reader = Callable[[str, bool], list[str]]

_ASKING = re.compile(r"\?|(?<=\n)(?:Find|Calculate|Compute|Solve|Evaluate|Simplify) ")
_NEXT_QUESTION = re.compile(
    r"(?<=[\s.])[#* ]{0,8}(?:Question|QUESTION|Problem|Exercise|Q|User|Human) ?\d{0,3}\*{0,2}:"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]{0,200}+>>")
_STEP_LABEL = re.compile(r"^[ #*]{0,8}(?:step \d{1,3}\b[:.]?|[-*•] )", re.I | re.M)
_ITEM_NUMBER = re.compile(r"^[ #*]{0,8}(\d{1,2})[.)] (?=\S)", re.M)
_SENTENCE_END = re.compile(r"(?<=[.!?]) (?![a-z])|(?<=[.!?]\*\*) |\n")
# Markdown uses #### too. A heading starts with a word or an item number, and has more text under it.
_HASHES = re.compile(r"(?<!#)####(?!#)(?! ?\**+(?:[A-Za-z]{2}|\d{1,2}[.)] )[^\n]{0,200}+\n\s*+\S)")
_ANNOUNCEMENT = re.compile(
    r"(?i:\banswer(?: to (?:the|this) \w++)?\*{0,2}(?: (?:is|would be|will be)\b| ?[:=]))"
    r"|(?i:<answer>|final answer\W{0,3}\n)"
    r"|^ ?A:(?![^\n]{0,200}+\n ?B:)",
    re.M,
)
_LEAD = re.compile(r"^[\s:]*+(?:\*\*:?\s++)?")
_RETRACTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correction|final answer)\b", re.I)
_AFTERTHOUGHT = re.compile(
    rf"\W{{0,8}}(?:[a-z]++\W{{1,4}})?(?:{ALTERNATIVE}|it (?:could|might|may)(?: also)? be)\b"
    r"(?P<offer>[^\n]++)",
    re.I,
)
_FILLER = re.compile(rf"\b(?:{ALTERNATIVE}|it|is|it's|be|could|might|even|the|answer)\b", re.I)
_DIGITS = re.compile(r"\d++")
_VARYING = re.compile(r"-?\d[\d.,/]*+|\b[A-H]\b")


def extract(response: str, read: Reader) -> str | None:
    """The response's answer in tidy notation, or None if it gives none."""
    reply = response.rpartition("</think>")[2].strip() or response.strip()
    reply, *later = _NEXT_QUESTION.split(reply, maxsplit=2)
    found = _marked(reply, read) or _unmarked(reply, read)
    if not found and later:  # nothing was answered yet, so that "next" question restated the one asked
        found = _settle(later[0], _boxed(later[0]))
    return _join(found) if found else None


def _marked(reply: str, read: Reader) -> list[str]:
    """The answer in a box, else after ####, else after words like "the answer is"."""
    reply = _before_invented_question(reply)
    if found := _settle(reply, _boxed(reply)):
        return found
    text = tidy(_CALCULATOR_NOTE.sub("", reply))
    return _settle(text, list(_announced(text, _HASHES, read))) or _settle(
        text, list(_announced(text, _ANNOUNCEMENT, read))
    )


def _before_invented_question(reply: str) -> str:
    """Base models run on into a question of their own, often with no label on it."""
    ends = [
        len(reply) - len(rest)
        for pattern in (_HASHES, _ANNOUNCEMENT)
        if (marker := pattern.search(reply))
        for sentence, rest in [_statement(reply[marker.end() :])]
        if len(sentence.split()) <= 3
    ]
    ends += [box.end for box in _boxed(reply)[:1]]
    line_end = reply.find("\n", min(ends)) if ends else -1
    asking = _ASKING.search(reply, line_end) if line_end >= 0 else None
    if not asking or _RETRACTION.search(reply, line_end, asking.start()):
        return reply
    return reply[: reply.rfind("\n", 0, asking.start())]


def _boxed(reply: str) -> list[Mark]:
    return [box._replace(text=text) for box in boxes(reply) if (text := trim(tidy(box.text)))]


def _announced(text: str, pattern: re.Pattern[str], read: Reader) -> Iterator[Mark]:
    for marker, following in zip_longest(markers := list(pattern.finditer(text)), markers[1:]):
        section = text[marker.end() : following.start() if following else None]
        sentence, rest = _statement(section)
        if (found := read(sentence, True)) and not _only_leads_in(marker[0], sentence, rest):
            yield Mark(_join(found), marker.start(), marker.end() + len(section) - len(rest))


def _statement(section: str) -> tuple[str, str]:
    """The first sentence after a marker, and the text after that."""
    section = _LEAD.sub("", section)
    sentence = _SENTENCE_END.split(section, maxsplit=1)[0].partition("</answer>")[0]
    return sentence, section[len(sentence) :]


def _only_leads_in(marker: str, sentence: str, rest: str) -> bool:
    """Whether the marker heads a worked solution or another marker, rather than the result itself."""
    if not rest and sentence.lower().endswith(("the ", "final ", "correct ")):
        return True
    is_label = marker.strip(" *").lower() in ("a:", "answer:")
    return is_label and len(sentence.split()) > 3 and bool(_DIGITS.search(rest))


def _settle(text: str, marks: list[Mark]) -> list[str]:
    """Every marked answer that was not taken back, and any alternative tacked on to the last."""
    if not marks:
        return []
    standing = [marks[0].text]
    for earlier, mark in pairwise(marks):
        if _RETRACTION.search(text, earlier.end, mark.start + len("answer")):
            standing.clear()
        standing.append(mark.text)
    return standing + _afterthought(text[marks[-1].end :])


def _afterthought(rest: str) -> list[str]:
    """The 41 of "... Or maybe 41."."""
    if match := _AFTERTHOUGHT.match(rest):
        offer = trim(tidy(_FILLER.sub("", _SENTENCE_END.split(match["offer"])[0]))).rstrip("?")
        if read_number(offer) or len(offer) == 1:
            return [offer]
    return []


def _unmarked(reply: str, read: Reader) -> list[str]:
    """A bare answer that opens the reply, else its only bold number, else its last statement."""
    text = _STEP_LABEL.sub("", tidy(_CALCULATOR_NOTE.sub("", reply)))
    if "1" in _ITEM_NUMBER.findall(text):
        text = _ITEM_NUMBER.sub("", text)
    lines = [line for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and lines[-1].rstrip().endswith("?"):
        lines.pop()  # the facts of an invented question are no answer either
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split("\n".join(lines))]
    stated = [(sentence, found) for sentence in sentences if (found := read(sentence, False))]
    stated = [(s, found) for s, found in stated if not s.endswith("?") or _AFTERTHOUGHT.match(s)]
    if not stated:
        return []
    chosen = _choose([sentence for sentence, _ in stated], _is_bare(sentences[0], read))
    sentence, found = stated[chosen]
    rivals = [
        candidate
        for index, (other, offered) in enumerate(stated)
        if (index == chosen + 1 and _AFTERTHOUGHT.match(other))
        or (index == chosen - 1 and _AFTERTHOUGHT.match(sentence))
        or (abs(index - chosen) == 1 and _are_parallel(sentence, other, read))
        for candidate in offered
    ]
    return rivals + found


def _choose(sentences: list[str], opens_bare: bool) -> int:
    if opens_bare and not any(_RETRACTION.search(sentence) for sentence in sentences):
        return 0
    bold = [index for index, sentence in enumerate(sentences) if bold_numbers(sentence)]
    if len(bold) == 1 and not any("=" in sentence for sentence in sentences[bold[0] + 1 :]):
        return bold[0]
    return len(sentences) - 1


def _is_bare(sentence: str, read: Reader) -> bool:
    """Whether the sentence is an answer and nothing more."""
    if sentence.endswith((":", "?", "!")) or len(sentence.split()) > 3 or not read(sentence, False):
        return False
    return bool(read_number(trim(sentence))) if read is numbers else len(sentence.split()) == 1


def _are_parallel(first: str, second: str, read: Reader) -> bool:
    """Whether two sentences are entries of one list: "It is 41. It is 42." Steps of working are not."""
    if _is_bare(first, read) and _is_bare(second, read):
        return True
    if "=" in first:  # the same sum twice
        posed = first.rpartition("=")[0]
        return posed == second.rpartition("=")[0] and bool(_DIGITS.search(posed))
    return _VARYING.sub("", trim(first)) == _VARYING.sub("", trim(second))


def _join(candidates: list[str]) -> str:
    """One answer if all are spellings of the same, else their list."""
    distinct = list(dict.fromkeys(candidates))
    last, *others = (read_number(candidate) for candidate in reversed(distinct))
    if last and all(other and other.equals(last) for other in others):
        return distinct[-1]
    return ", ".join(distinct)
