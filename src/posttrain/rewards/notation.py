"""LaTeX and Markdown: finding boxes, and removing what only affects the look of an answer.

Every pattern in this package runs on text that a model wrote, so each must take linear time: a repeat is
bounded, or possessive and anchored to the start of its run.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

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
