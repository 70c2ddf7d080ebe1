"""Evens out how answers are written, in other scripts, LaTeX and Markdown, and reads plain numbers.

Text is in "tidy notation" once it has passed through `standardised` and then `tidy`. Every pattern in this
package runs on text that a model wrote, so each must take linear time: a repeat is bounded, or possessive and
anchored to the start of its run.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

# Cyrillic to Khmer, then Chinese, Japanese and Korean. Greek is left out, because formulas use it.
NON_LATIN = "\u0400-\u1cff\u3005\u3040-\ud7a3"

ANSWER_IS = "|".join(
    [
        r"\b(?:antwort|respuesta|réponse|resposta|risposta|jibu|jawaban|ответ)"
        r"(?: (?:final|correct|corret|giust)[a-z]{0,2})?\*{0,2}"
        r"(?: ?:| (?:ist|lautet|es|est|é|è|ni|adalah|—)(?= |:))",
        r"(?:答案|答え|正解|回答|정답|답변|คำตอบ|উত্তর|उत्तर|సమాధానం|الإجابة|الجواب)\*{0,2} ?"
        r"(?:[:ঃ是为為は은]|คือ|হলো?|হচ্ছে|है(?=:)|هي|هو)",
    ]
)

_SPACES = re.compile(r"\r\n?|[\x85\u2028\u2029]|([\xa0\u2000-\u200a\u202f\u205f\u3000])")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)[\xa0\u2009\u202f，](?=\d{3}(?!\d))")
_WITHIN_NUMBER = re.compile(r"(?<=\d)[．：](?=\d)")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_PUNCTUATION = str.maketrans(
    {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms of ASCII
    | dict.fromkeys("。．｡।॥۔։።။។", ". ")
    | dict.fromkeys("，、،", ", ")
    | dict.fromkeys("？؟", "? ")
    | dict.fromkeys("；؛", "; ")
    | dict.fromkeys("「」『』«»", '"')
    | dict.fromkeys("\u200b\u200e\u200f\u061c\ufeff", "")
    | {"！": "! ", "：": ": ", "٫": ".", "٬": ",", "٪": "%"}
)
_SMALL_SCALES = {"百": 100, "千": 1000, "백": 100, "천": 1000}
_LARGE_SCALES = dict.fromkeys("万萬만", 10**4) | dict.fromkeys("亿億억", 10**8)
# 千克 is a kilogram and 百分 a per cent, so those are units.
_SCALE = f"[{''.join(_SMALL_SCALES | _LARGE_SCALES)}](?![克米瓦卡分])"
_SCALED = re.compile(
    rf"(?<![\d.,])(?:\d[\d,]{{0,12}}+(?:\.\d{{1,6}})? ?(?:{_SCALE}){{1,2}}){{1,6}}\d{{0,4}}+"
)
_OR = re.compile(
    rf"(?:或者?是?|还是|または|もしくは|หรือ|또는|(?<![{NON_LATIN}])(?:か|или|অথবা|বা|या|లేదా|أو))"
    r"(?= ?[-$(]?[0-9A-Za-z\\])"
)
_SCRIPT_CHANGE = re.compile(rf"(?<=[{NON_LATIN}])(?=[-0-9A-Za-z$(\\])|(?<=[0-9A-Za-z$)}}%])(?=[{NON_LATIN}])")


def composed(text: str) -> str:
    """Text with one spelling for each accented letter, space and line end."""
    return _SPACES.sub(lambda found: " " if found[1] else "\n", unicodedata.normalize("NFC", text))


def standardised(text: str) -> str:
    """Text with ASCII digits and punctuation, and with spaces around numbers in scripts that write none."""
    if text.isascii():
        return composed(text) if "\r" in text else text
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    text = _WITHIN_NUMBER.sub(lambda mark: unicodedata.normalize("NFKC", mark[0]), text)
    text = composed(_GROUP_SEPARATOR.sub(",", text)).translate(_PUNCTUATION)
    return _SCRIPT_CHANGE.sub(" ", _OR.sub(" or ", _SCALED.sub(_multiplied_out, text)))


def _multiplied_out(number: re.Match[str]) -> str:
    """Turns 7万5千 into 75000."""
    total = group = digits = Decimal(0)
    for part in re.findall(r"[\d.]+|\S", number[0].replace(",", "")):
        if part in _SMALL_SCALES:
            group, digits = group + digits * _SMALL_SCALES[part], Decimal(0)
        elif part in _LARGE_SCALES:
            scaled = (group + digits) * _LARGE_SCALES[part]
            total = total + scaled if scaled else total * _LARGE_SCALES[part]
            group = digits = Decimal(0)
        else:
            digits = Decimal(part)
    return format((total + group + digits).normalize(), "f")


_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{| ++(?P<bare>[^\s${}]++))")
_BRACE = re.compile(r"\\.|[{}]")
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r" \times ", "÷": r" \div ", "·": r" \cdot ", "π": r"\pi ", "∞": r"\infty "}
    | {"±": r" \pm ", "≤": r" \le ", "≥": r" \ge ", "≠": r" \ne ", "≈": "=", "²": "^2", "³": "^3", "’": "'"}
    | {"½": " 1/2", "⅓": " 1/3", "⅔": " 2/3", "¼": " 1/4", "¾": " 3/4", "⁄": "/"}
    | dict.fromkeys("€£¥₹¢°`", "")
)
_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm)|mbox) ?\{([^{}]*+)\}"
_MATRIX = re.compile(r"\\begin\{(\w?matrix|array|cases)\}.{0,1000}?\\end\{\1\}", re.S)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?=[a-zA-Z]{2})", r"\\"),  # commands that were escaped twice on their way into a data set
        (r"\\! ?|\\(?:left|right|displaystyle)(?![a-zA-Z])|\\?\$|(?<!\\)\\[()\[\]]", ""),
        (r"\{,\}|(?<=\d)\\,(?=\d{3})", ","),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", ""),
        (_FONT, r" \1"),
        (_FONT, r" \1"),  # one font may be set inside another
        (r"\\[dtc]?frac ?", r"\\frac"),
        (r"\} \{", "}{"),
        (r"\\frac(\d) ?(?=[\d{])", r"\\frac{\1}"),
        (r"\\frac(\{[^{}]*+\}) ?(\d)", r"\\frac\1{\2}"),
        (r"√ ?(\d++|[a-z])", r"\\sqrt{\1}"),
        (r"√", "sqrt"),
        (r"\\approx", "="),
        (r"\\%", "%"),
        (r"(?<=[\w)])\*\*(?=\d)", "^"),
        (r"[^\S\n]++", " "),
    ]
]


class Mark(NamedTuple):
    """Something that a text presents as its answer, and where it does so."""

    text: str
    start: int
    end: int


def boxes(text: str) -> Iterator[Mark]:
    """The contents of each \\boxed{...}, up to the first that is never closed."""
    position = 0
    while box := _BOX.search(text, position):
        if box["bare"]:
            position = box.end()
            yield Mark(box["bare"], box.start(), position)
            continue
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                position = brace.end()
                yield Mark(text[box.end() : brace.start()].strip(), box.start(), position)
                break
        else:
            return


def tidy(text: str) -> str:
    """Text without maths delimiters, fonts, spacing, currency and degree signs. Bold marks stay."""
    text = _MATRIX.sub(lambda matrix: matrix[0].replace("\n", " "), text.translate(_SYMBOLS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def trim(answer: str) -> str:
    """A short answer without the emphasis, quotes and punctuation around it."""
    return " ".join(answer.replace("**", "").split()).lstrip('*_"“:, ').rstrip('*_"”.,;: ')


def tidy_answer(text: str) -> str:
    return trim(tidy(standardised(text)))


MAX_ANSWER_CHARACTERS = 1000

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Digits are grouped in threes, or in twos and a three as in India.
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})++(?!\d)|[1-9]\d?(?:,\d\d(?=,)){1,2},\d{3}(?![\d,])|\d++)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d++)?|\.\d++)"
# Words that change a number's value or offer another. Any other word after a number is taken for its unit.
_NOT_UNITS = "or|oder|ou|and|not|pi|sqrt|squared|cubed|factorial|sin|cos|tan|ln|log|" + "|".join(_SCALES)
_UNIT = rf"""
    (?: [ /][{NON_LATIN}]++
      | [ /-] (?!(?:{_NOT_UNITS})\b) (?:[^\W\d_]{{2,}}+) | [ ][mgshl]\b | (?<=[a-z])(?:/[a-z]|[ ]a)\b
      | [ ]?(?:[kcm]m|[km]g|ml|ft|lbs?|oz|mph|hrs?|mins?|st|nd|rd|th)\b )
    \.? (?:\^[23]|\^\{{[23]\}})?
"""
_NUMBER = re.compile(
    rf"""
    (?: (?P<sign>-|minus|negative) [ ]? | \+ )?
    (?: (?:(?P<whole>\d++)[ ]?)?
        \\frac\{{[ ]?(?P<top>-?{_DECIMAL})[ ]?\}}\{{[ ]?(?P<bottom>-?{_DECIMAL})[ ]?\}}
      | (?:(?P<whole_>\d++)[ ])? (?P<top_>{_DECIMAL}) [ ]?/[ ]? (?P<bottom_>-?{_DECIMAL})
      | (?P<decimal>{_DECIMAL}|[1-9]\d{{0,2}}(?:[ ]000)++)
        (?: e(?P<power>[-+]?\d{{1,3}})
          | [ ]?(?:\\times|\\cdot|x|\*)[ ]?10\^(?:\{{(?P<power_>-?\d{{1,3}})\}}|(?P<power__>-?\d{{1,3}})) )? )
    (?: [ ](?P<scale>{"|".join(_SCALES)})\b )?
    (?P<percent> [ ]?% | [ ]per[ ]?cent\b )?
    (?:{_UNIT}){{0,6}}+
    """,
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    percent: bool
    rounded: bool  # written to six decimal places or more, so it may stand for a value that has no end

    def equals(self, other: "Number") -> bool:
        """50% equals both 50 and 0.5, because data sets write their percentages both ways."""
        pairs = [(self.value, other.value)]
        if self.percent != other.percent:
            pairs.append((self._share(), other._share()))
        if self.rounded or other.rounded:
            return any(abs(a - b) <= min(Fraction(1, 2 * 10**6), abs(b) / 10**5) for a, b in pairs)
        return any(a == b for a, b in pairs)

    def _share(self) -> Fraction:
        return self.value / 100 if self.percent else self.value


def read_number(answer: str) -> Number | None:
    """The number that the whole of a tidied answer states, or None if it is anything else."""
    if answer[:1] + answer[-1:] in ("()", "{}"):
        answer = answer[1:-1].strip()
    match = _NUMBER.fullmatch(answer) if len(answer) <= MAX_ANSWER_CHARACTERS else None
    if not match:
        return None
    # A name cannot be used twice in one pattern, so the alternatives add underscores to it.
    parts = {name.rstrip("_"): text for name, text in match.groupdict().items() if text}
    if "decimal" in parts:
        value = _exact(parts["decimal"]) * Fraction(10) ** int(parts.get("power", 0))
    elif bottom := _exact(parts["bottom"]):
        value = int(parts.get("whole", 0)) + _exact(parts["top"]) / bottom
    else:
        return None
    value *= _SCALES.get(parts.get("scale", "").lower(), 1)
    places = len(parts.get("decimal", "").partition(".")[2])
    return Number(-value if "sign" in parts else value, "percent" in parts, places >= 6)


def _exact(digits: str) -> Fraction:
    return Fraction(digits.replace(",", "").replace(" ", ""))
