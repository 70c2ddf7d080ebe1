"""Finds the option that a response to a multiple-choice question picks, by its letter or its text."""

import re
import string
from collections.abc import Sequence

from posttrain.rewards.extract import (
    ALTERNATIVE,
    ALTERNATIVE_WORD,
    SentenceReader,
    extract,
    phrases,
    text_before,
    without_reasons,
)
from posttrain.rewards.matching import normalised
from posttrain.rewards.notation import read_number, tidy, tidy_answer, trim

_BARE = re.compile(r"[(\[]?([A-Za-z])[)\]]?!?")
# A full stop after the letter that opens a line is no end of a sentence.
_LINE_LABEL = re.compile(r"^([ *#-]{0,6})([A-Z])\.(\*\*)? (?=\S)", re.M)
_LABEL = re.compile(r"\(?([A-Z])(?:[.):]| -) |\(?([a-z])\) ")
_LETTER = re.compile(
    r"""
    (?<![\w'\\^/+={]) (?<![-+=][ ]) (?<!\w[-.(])
    (?: (?P<labelled> (?i:option|choice|letter|answer):?[ ][(\[]? [A-Z] [)\]]? | (?i:option)[ ][b-z]
                    | \([A-Za-z]\) | \[[A-Z]\] | [A-Z](?:\)|[.:](?=[ ]\S)) )
      | [A-Z] (?:/[A-Z])*+ )
    (?![\w'^/({]|[ ]?[+=]|[-.]\w)
    """,
    re.VERBOSE,
)
# After any other word, a lone capital is a name, as in "vitamin C" and "point B".
_INTRODUCES = re.compile(
    rf"(?:^|[^a-z ] ?|\b(?:{ALTERNATIVE}|is|be|s|so|therefore|thus|hence|think|say|guess|choose|pick"
    r"|select|with|leaves|and|but|either|both|not|[a-z]+ly|ist|es|est|(?-i:[A-Z])) )$",
    re.I,
)
_WORD_FOLLOWS = re.compile(r" (?!(?:or|and|is)\b)[a-z]")
_DENIED_BEFORE = re.compile(
    r"(?:\bnot|n't|\bneither|\bnor|\bthan|\bunlike|\brules? out|不是|不选)(?: be)? ?$", re.I
)
_DENIED_AFTER = re.compile(
    r" (?:is not|isn't|cannot|can't|does not|doesn't)\b"
    r"|.{0,80}?(?:\b(?:is|are|-|:) (?:wrong|incorrect|not (?:it|correct|right|the answer))\b|\bruled out\b)",
    re.I,
)
_JOINED = re.compile(rf"[ ,;/&(]*+(?:(?:{ALTERNATIVE}|and)[ ,]++)*+", re.I)
_CONTRAST = re.compile(r"\b(?:but|while|whereas|as|is)\b")
_CONCLUDES = re.compile(
    r"(?i:\b(?:option|choice|one) (?:is|would be)\b|\banswer\W{0,2}:|\b(?:choose|pick|select|go with)\b|选)"
    r"|(?i:\bis (?:the )?(?:correct|right|best|answer)\b)"
    r"|^(?i:so|therefore|thus|hence),? (?:it is |it's |option )?\(?[A-Z](?:[).]|$)"
)


def letter_in(answer: str) -> str | None:
    """The letter of an answer that is written as "B", "(b)" or "B. text"."""
    found = _BARE.fullmatch(answer) or _LABEL.match(answer)
    return next(filter(None, found.groups())).upper() if found else None


class Options:
    """A question's options. Where their texts are not known, any letter may be one."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.letters = string.ascii_uppercase[: len(texts)] if texts else string.ascii_uppercase
        self._texts = [tidy_answer(text) for text in texts]
        self._words = [normalised(text) for text in self._texts]
        self._numbers = [read_number(text) for text in self._texts]

    def picked(self, reply: str) -> str | None:
        """The letter of the one option that the reply settles on."""
        if whole := self.named(trim(tidy(reply))):
            return whole
        reader = SentenceReader(self._read, self._is_bare, _concludes)
        given = extract(_LINE_LABEL.sub(r"\1(\2)\3 ", reply), reader)
        letters = set(self._read(given, True)) if given else set()
        return letters.pop() if len(letters) == 1 else None

    def named(self, answer: str) -> str | None:
        """The option whose letter or text the whole of a tidied answer is."""
        if (bare := _BARE.fullmatch(answer)) and bare[1].upper() in self.letters:
            return bare[1].upper()
        if not answer or not self._texts:
            return None
        words, number = normalised(answer), read_number(answer)
        for fits in (
            [text == answer for text in self._texts],
            [text == words for text in self._words],
            [bool(number and other and number.equals(other)) for other in self._numbers],
        ):
            if sum(fits) == 1:
                return self.letters[fits.index(True)]
        return None

    def _read(self, sentence: str, announced: bool) -> list[str]:
        sentence = trim(sentence)
        if letter := self.named(sentence):
            return [letter]
        if (label := _LABEL.match(sentence)) and self.named(sentence[label.end() :]):
            sentence = label[0].strip(".: -")  # letters in the option's own text offer nothing
        clause = sentence if ALTERNATIVE_WORD.search(sentence) else without_reasons(sentence)
        if groups := self._groups(clause.rstrip(), announced):
            return groups[0 if announced or _LABEL.match(sentence) else -1]
        return [letter for phrase in phrases(sentence, announced) if (letter := self.named(phrase))]

    def _groups(self, clause: str, announced: bool) -> list[list[str]]:
        """The letters that a clause puts forward. Those that it offers side by side are in one group."""
        if opening := re.match(r"([a-z])\)", clause):
            clause = f"({opening[1]}){clause[2:]}"
        mentions = [each for each in _LETTER.finditer(clause) if _is_option(each)]
        groups: list[list[str]] = []
        previous = None
        for index, mention in enumerate(mentions):
            end = mentions[index + 1].start() if index + 1 < len(mentions) else len(clause)
            if _DENIED_BEFORE.search(text_before(mention)):
                continue
            if _DENIED_AFTER.match(clause, mention.end(), end) and not (announced and index == 0):
                continue
            if not previous or not _side_by_side(previous, mention):
                groups.append([])
            named = mention[0].rpartition(" ")[2].upper()
            groups[-1] += [letter for letter in named if letter in self.letters]
            previous = mention
        return [group for group in groups if group]

    def _is_bare(self, sentence: str) -> bool:
        answer = trim(sentence)
        return bool(self.named(answer) or _LABEL.match(answer)) and not _concludes(answer)


def _is_option(mention: re.Match[str]) -> bool:
    if mention["labelled"]:
        return True
    before = text_before(mention)
    may_be_word = mention[0] == "I" or (mention[0] == "A" and not before.rstrip()[-1:].isalpha())
    if may_be_word and _WORD_FOLLOWS.match(mention.string, mention.end()):
        return False
    return bool(_INTRODUCES.search(before))


def _side_by_side(first: re.Match[str], second: re.Match[str]) -> bool:
    gap = first.string[first.end() : second.start()]
    is_joined = bool(_JOINED.fullmatch(gap) or ALTERNATIVE_WORD.search(gap))
    if first["labelled"] and not second["labelled"]:  # in "(D) A or B", the rest is the option's text
        return is_joined and bool(gap.strip())
    return is_joined or bool(first["labelled"] and len(gap.split()) <= 2 and not _CONTRAST.search(gap))


def _concludes(sentence: str) -> bool:
    return bool(_CONCLUDES.search(trim(sentence)))
