"""Plain numbers, read and compared exactly: integers, decimals, fractions and percentages, with units."""

import re
from dataclasses import dataclass
from fractions import Fraction

from posttrain.rewards.notation import NON_LATIN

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
