"""Whether an extracted answer is the gold number, words or formula. Both come in tidy notation."""

import re

from posttrain.rewards import sentences, symbolic
from posttrain.rewards.literals import literal_kind
from posttrain.rewards.plain import Number, read_number
from posttrain.rewards.scripts import NON_LATIN
from posttrain.rewards.sentences import Reader

_WORDS = re.compile(
    rf"(?=.*?(?:[^\W\d_]{{3}}|[{NON_LATIN}])|(?i:no)$)(?:[^\W_]|[ ',.{NON_LATIN}]|(?<=[a-z]{{2}})-)++"
)
# A Chinese or Japanese sentence has no spaces to show where its answer ends.
_COPULA = re.compile(r"^.*[是为は] ?|(?:です|である|입니다)$")
_ARTICLE = re.compile(r"^(?:the|an?) ")
_NAME = re.compile(r"([a-zA-Z]) ?=")
_SEVERAL = re.compile(r"[;<>]|, |,[^\d]|\b(?:or|and)\b|=.*,.*=")
_BEYOND_ARITHMETIC = re.compile(r"[\^!]|sqrt|\\(?!times|cdot|div|frac)[a-zA-Z]")
_TRAILING_UNIT = re.compile(r"(?<=[\d}i]) (?!(?:pi|sqrt)\b)[a-z]{2,}+(?: [a-z]{2,}+)?(?:\^[23])?$")
_LIST_TOKEN = re.compile(r"[(\[{]|[)\]}]|(?:[,;](?!\d{3}\b) ?| (?=and |or ))(?:and |or )?")


def reader_for(gold: str) -> Reader:
    if kind := literal_kind(gold):
        return sentences.shaped_like(kind.pattern)
    if _gold_number(gold):
        return sentences.NUMBERS
    formula = _TRAILING_UNIT.sub("", gold)
    is_formula = not _is_words(gold) and sentences.formulas(formula, False) == [formula]
    return sentences.FORMULAS if is_formula else sentences.PHRASES


def matches(given: str, gold: str) -> bool:
    """Raises TimeoutError if a formula cannot be compared within the limits."""
    if given == gold:
        return True
    if kind := literal_kind(gold):
        return kind.matches(given, gold)
    if number := _gold_number(gold):
        return _matches_number(given, gold, number)
    if _is_words(gold):
        forms = [_ARTICLE.sub("", form.casefold()) for form in (given, _COPULA.sub("", given).strip('" '))]
        return _ARTICLE.sub("", gold.casefold()) in forms
    return symbolic.equivalent(_TRAILING_UNIT.sub("", given), _TRAILING_UNIT.sub("", gold))


def matches_all(given: str, golds: tuple[str, ...]) -> bool:
    """Whether a list holds every one of several gold answers, in any order, and nothing else."""
    if r"\pm" in given or given.startswith(r"\{"):
        return matches(given, ", ".join(golds))
    ours, theirs = _entries(given), [entry for gold in golds for entry in _entries(gold)]
    return all(any(matches(entry, gold) for entry in ours) for gold in theirs) and all(
        any(matches(entry, gold) for gold in theirs) for entry in ours
    )


def _entries(answer: str) -> list[str]:
    """A list's entries. A comma inside brackets, or in a date, separates none."""
    if literal_kind(answer):
        return [answer]
    entries, start, depth = [], 0, 0
    for token in _LIST_TOKEN.finditer(answer):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        elif depth == 0:
            entries.append(answer[start : token.start()].strip())
            start = token.end()
    return list(dict.fromkeys([*entries, answer[start:].strip()]))


def _is_words(gold: str) -> bool:
    return bool(_WORDS.fullmatch(gold)) and not re.search(r"\d,| (?:and|or) -?\d", gold)


def _gold_number(gold: str) -> Number | None:
    """The gold's value if it is a plain number, with or without a name: "5" or "x = 5"."""
    name = _NAME.match(gold)
    return read_number(gold[name.end() :].strip() if name else gold)


def _matches_number(given: str, gold: str, expected: Number) -> bool:
    names = {name[1] for text in (given, gold) if (name := _NAME.match(text))}
    if len(names) > 1 or _SEVERAL.search(given):
        return False
    result = given.rpartition("=")[2].strip()
    if number := read_number(result):
        return number.equals(expected)
    # 2^{10} is a way to write 1024, but 23 \times 17 leaves to the grader the sum that was set.
    if not _BEYOND_ARITHMETIC.search(result):
        return False
    return symbolic.equivalent(_TRAILING_UNIT.sub("", result), str(expected.value))
