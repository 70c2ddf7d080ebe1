"""What one sentence puts forward as its answer. Each reader returns every candidate on offer, so a
sentence that commits itself gives one, and a hedge gives several."""

import re
from itertools import pairwise

from posttrain.rewards.notation import trim
from posttrain.rewards.plain import read_number

ALTERNATIVE = r"(?:or(?! (?:more|less|fewer)\b)|maybe|perhaps|possibly|alternatively|otherwise|if not)"
_ALTERNATIVE = re.compile(rf"\b{ALTERNATIVE}\b", re.I)
_LEADING_ASIDE = re.compile(
    r"^(?:so,? )?(?:after|because|since|when|if|with|out of|of|in|on)\b.{1,200}?, ", re.I
)
_TRAILING_ASIDE = re.compile(r" (?:after|because|since|when|if|out of|every|per)\b| \([a-z]{3}", re.I)
_VERB = re.compile(r"\b(?:is|are|was|were|be|equals|get|gives)\b:? ", re.I)

# A term is a number with any maths attached to it, so the 3 of "5 + 3" or "2\sqrt{3}" never stands alone.
_PIECE = r"(?:[^\s,;:=—]|(?<=\d)[,:](?=\d))++"
_OPERATOR = r"(?:[-+*/^]|\\(?:times|cdot|div|pm))"
_MODIFIERS = "pi|percent|squared|cubed|hundred|thousand|million|billion|trillion"
_TERM = re.compile(
    rf"""
    (?: (?:{_OPERATOR}|negative|minus) [ ] )?
    (?<![^\s,;:=—]) (?![a-z]{{2,20}}\^[23]) (?=[^\s,;:=—]{{0,20}}(?:\d|\\(?!boxed))) {_PIECE}
    (?: [ ] (?:{_OPERATOR}|x|plus|minus|times|divided[ ]by) [ ] (?=[\d\\(.-]|[a-z]\b) {_PIECE}
      | [ ] (?=[\\}}+*/^%]|\d++/\d|(?:000|{_MODIFIERS})\b) {_PIECE}
      | [ ] -$
    )*+
    """,
    re.VERBOSE,
)
_DENIED = re.compile(
    r"(?:(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?|\bthan|[<>≠]=?|!=|\\[lgn]eq?) ?$", re.I
)
_LIST_GAP = re.compile(r"(?: ?[a-z]++(?=[,;]| and ))?[\s,;|&]*+(?:(?:and|to) )?", re.I)
_BOLD = re.compile(r"\*\*([^*\n]{1,100}+)\*\*")
_CHOICE = re.compile(
    r"(?<![\w'\\])(?<!not )(?:[B-H]|A(?! (?!or\b|and\b|is\b)[a-z])|(?<=\()[a-h](?=\)))(?![\w'])"
)
_VERDICT = re.compile(r"(yes|no|true|false)[,!](?!.*\b(?:yes|no|true|false)\b)", re.I)


def bold_numbers(sentence: str) -> list[str]:
    return [trim(text) for text in _BOLD.findall(sentence) if read_number(trim(text))]


def numbers(sentence: str, announced: bool) -> list[str]:
    """The bold number, else the result after the last "=", else the last number in the main clause.

    Where the sentence was `announced` by words like "the answer is", the first number counts instead.
    """
    bold, sentence = bold_numbers(sentence), trim(sentence)
    terms = _terms(sentence)
    for left, right in pairwise(terms):
        if _ALTERNATIVE.search(sentence, left.end(), right.start()):
            return [_clean(term[0]) for term in terms]
    if bold and "=" not in sentence:
        return bold
    _, equals, clause = sentence.rpartition("=")
    if not equals:
        clause = _main_clause(clause)
    terms = [term for term in _terms(clause) if not _DENIED.search(equals + clause[: term.start()][-20:])]
    # Numbers with nothing but punctuation or a unit between them are a list.
    lists: list[list[str]] = []
    for index, term in enumerate(terms):
        if not (index and _LIST_GAP.fullmatch(clause, terms[index - 1].end(), term.start())):
            lists.append([])
        lists[-1].append(_clean(term[0]))
    return lists[0 if announced or equals else -1] if lists else []


def choices(sentence: str, announced: bool) -> list[str]:
    """The option letters, A to H, that the sentence names."""
    sentence = trim(sentence)
    if len(sentence) == 1 and sentence in "abcdefgh":
        return [sentence.upper()]
    clause = sentence if _ALTERNATIVE.search(sentence) else _TRAILING_ASIDE.split(sentence)[0]
    return [letter.upper() for letter in _CHOICE.findall(clause)]


def phrases(sentence: str, announced: bool) -> list[str]:
    """The words or formula that complete the sentence: "Paris", in "The capital is Paris"."""
    sentence = trim(sentence)
    if _ALTERNATIVE.search(sentence):
        return [sentence if announced else trim(_VERB.split(sentence, maxsplit=1)[-1])]
    if verdict := _VERDICT.match(sentence):
        return [verdict[1]]
    clause = _TRAILING_ASIDE.split(sentence)[0]
    phrase = trim(clause if announced else _VERB.split(_LEADING_ASIDE.sub("", clause), maxsplit=1)[-1])
    return [phrase] if any(character.isalnum() for character in phrase) else []


def _terms(text: str) -> list[re.Match[str]]:
    return list(_TERM.finditer(text))


def _main_clause(sentence: str) -> str:
    """The sentence without its conditions and reasons, as long as that leaves a number."""
    if _TERM.search(clause := _LEADING_ASIDE.sub("", sentence)):
        sentence = clause
    return clause if _TERM.search(clause := _TRAILING_ASIDE.split(sentence)[0]) else sentence


def _clean(term: str) -> str:
    """A term without the sentence's own punctuation."""
    term = trim(term.rstrip("!"))
    if term.count("(") != term.count(")"):
        term = term.removeprefix("(").removesuffix(")")
    return term
