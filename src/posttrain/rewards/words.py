"""Short answers compared as words, as visual question answering does."""

import re
import unicodedata

from posttrain.rewards.scripts import NON_LATIN, standardised

_NUMBERS = {
    word: str(value)
    for value, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    )
}
_ARTICLES = ("a", "an", "the")
# The vowel signs of Indian scripts and Thai are part of a word, though \w leaves them out.
_WORD = re.compile(rf"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|(?:[^\W_]|(?!・)[{NON_LATIN}])+")


def normalised(text: str) -> str:
    """Without case, punctuation or articles, and with small numbers as digits."""
    folded = unicodedata.normalize("NFKC", standardised(text)).casefold()
    words = [
        _NUMBERS.get(word, word) for word in _WORD.findall(re.sub(r"(?<=\d),(?=\d{3}\b)|['’]", "", folded))
    ]
    return " ".join([word for word in words if word not in _ARTICLES] or words) or text.strip()
