"""What one sentence puts forward as its answer. Each reader returns every candidate on offer, so a
sentence that commits itself gives one, and a hedge gives several."""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from posttrain.rewards.notation import trim
from posttrain.rewards.plain import read_number
from posttrain.rewards.scripts import NON_LATIN

ALTERNATIVE = (
    r"(?:or(?! (?:more|less|fewer)\b)|maybe|perhaps|possibly|alternatively|otherwise|if not|oder|ou|o(?= \d))"
)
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
_LIST_GAP = re.compile(
    rf"(?: ?(?:[a-z]++|[{NON_LATIN}])(?=[,;]| and ))?[\s,;|&]*+(?:(?:and|to|和|と|и) )?", re.I
)
_BOLD = re.compile(r"\*\*([^*\n]{1,100}+)\*\*")
_VERDICT = re.compile(r"(yes|no|true|false)[,!](?!.*\b(?:yes|no|true|false)\b)", re.I)

# A formula is a run of anything but words. Letters next to an operator are variables, as in "ab + 1".
_SIGN = r"(?:[-+*/^=<>&]|\\(?:times|cdot|[lgn]eq?))"
_WORD = (
    rf"(?:[(\"]?(?!(?:sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp)\b)"
    rf"(?:[^\W\d_]|[{NON_LATIN}])(?:[^\W\d_]|['{NON_LATIN}]|(?<=[a-z]{{2}})-(?=[a-z]{{2}}))++"
    rf"[)\".,;:!?]*+(?!\S)(?! {_SIGN} )|[{NON_LATIN}]|[aAI](?= (?!or |and )[a-z]{{2}})|I'|[:—](?= ))"
)
_SYMBOLS = rf"(?!{_WORD})\S++"
_FORMULA = re.compile(rf"(?<!\S){_SYMBOLS}(?:(?<=[-+*/^=<>&]) \S++|(?<![a-z]:) (?:(?:or|and) )?{_SYMBOLS})*+")
_QUALIFIER = re.compile(r" (?:for|where|which|with|at|as)\b")


class Reader(NamedTuple):
    """How to find one kind of answer in sentences."""

    read: Callable[[str, bool], list[str]]
    """Takes a sentence, and whether words like "the answer is" announced it."""
    is_bare: Callable[[str], bool] = lambda sentence: len(sentence.split()) == 1
    """Whether a sentence that has an answer is nothing more."""
    concludes: Callable[[str], bool] = lambda sentence: False
    """Whether a sentence that has an answer outweighs those around it."""


def bold_numbers(sentence: str) -> list[str]:
    return [trim(text) for text in _BOLD.findall(sentence) if read_number(trim(text))]


def numbers(sentence: str, announced: bool) -> list[str]:
    """The bold number, else the result after the last "=", else the last number in the main clause.

    Where the sentence was `announced` by words like "the answer is", the first number counts instead.
    """
    bold, sentence = bold_numbers(sentence), trim(sentence)
    if _is_hedge(terms := _terms(sentence)):
        return [_clean(term[0]) for term in terms]
    if bold and "=" not in sentence:
        return bold
    _, equals, clause = sentence.rpartition("=")
    terms = _terms(clause if equals else _main_clause(clause, _terms))
    return [_clean(term) for term in _offered(terms, announced or bool(equals), equals)]


def formulas(sentence: str, announced: bool) -> list[str]:
    """The last formula in the main clause or, where the sentence was announced, the first."""
    sentence = trim(sentence)
    if not _is_hedge(terms := _formulas(sentence)):
        statement = _QUALIFIER.split(clause := _main_clause(sentence, _formulas))[0]
        is_complete = _formulas(statement) and _VERB.search(statement + " ")
        terms = _formulas(statement if is_complete else clause)
    found = [term[0] for term in terms] if _is_hedge(terms) else _offered(terms, announced)
    return [trim(formula) for formula in found] or (phrases(sentence, True) if announced else [])


def shaped_like(pattern: re.Pattern[str]) -> Reader:
    """A reader of dates, or of whatever else `pattern` finds."""
    return Reader(partial(_shaped, pattern), lambda sentence: bool(pattern.fullmatch(trim(sentence))))


def _shaped(pattern: re.Pattern[str], sentence: str, announced: bool) -> list[str]:
    def find(text: str) -> list[re.Match[str]]:
        return list(pattern.finditer(text))

    sentence = trim(sentence)
    if _is_hedge(terms := find(sentence)):
        return [term[0] for term in terms]
    # The comma of "On March 1, 2024" ends no aside, so the sentence is cut only if it has a choice to make.
    terms = find(_main_clause(sentence, find)) if len(terms) > 1 else terms
    return _offered(terms, announced) or (phrases(sentence, True) if announced else [])


def phrases(sentence: str, announced: bool) -> list[str]:
    """The words or formula that complete the sentence: "Paris", in "The capital is Paris"."""
    sentence = trim(sentence)
    if _ALTERNATIVE.search(sentence):
        return [sentence if announced else trim(_VERB.split(sentence, maxsplit=1)[-1])]
    if verdict := _VERDICT.match(sentence):
        return [verdict[1]]
    clause = without_reasons(sentence)
    phrase = trim(clause if announced else _VERB.split(_LEADING_ASIDE.sub("", clause), maxsplit=1)[-1])
    return [phrase] if any(character.isalnum() for character in phrase) else []


def without_reasons(sentence: str) -> str:
    return _TRAILING_ASIDE.split(sentence, maxsplit=1)[0]


def _terms(text: str) -> list[re.Match[str]]:
    return list(_TERM.finditer(text))


def _formulas(text: str) -> list[re.Match[str]]:
    """A lone letter is left out: it is what the sentence speaks of, as in "that solves it for x"."""
    return [term for term in _FORMULA.finditer(text) if re.search(r"\d|\\[a-z]|\w.*\w", term[0])]


def _is_hedge(terms: list[re.Match[str]]) -> bool:
    return any(_ALTERNATIVE.search(left.string, left.end(), right.start()) for left, right in pairwise(terms))


def _offered(terms: list[re.Match[str]], first: bool, before: str = "") -> list[str]:
    """The first or last term that is not denied. Terms with only punctuation between are a list."""
    terms = [
        term
        for term in terms
        if not _DENIED.search(before + term.string[max(term.start() - 20, 0) : term.start()])
    ]
    lists: list[list[str]] = []
    for index, term in enumerate(terms):
        if not (index and _LIST_GAP.fullmatch(term.string, terms[index - 1].end(), term.start())):
            lists.append([])
        lists[-1].append(term[0])
    return lists[0 if first else -1] if lists else []


def _main_clause(sentence: str, find: Callable[[str], list[re.Match[str]]]) -> str:
    """The sentence without its conditions and reasons, as long as that leaves something to find."""
    for cut in (partial(_LEADING_ASIDE.sub, ""), without_reasons):
        if (clause := cut(sentence)) != sentence and find(clause):
            sentence = clause
    return sentence


def _clean(term: str) -> str:
    """A term without the sentence's own punctuation."""
    term = trim(term.rstrip("!"))
    if term.count("(") != term.count(")"):
        term = term.removeprefix("(").removesuffix(")")
    return term


NUMBERS = Reader(numbers, lambda sentence: len(sentence.split()) <= 3 and bool(read_number(trim(sentence))))
FORMULAS = Reader(formulas)
PHRASES = Reader(phrases)
