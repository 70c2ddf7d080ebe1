"""Other writing systems: their digits, punctuation and words for "answer"."""

import re
import unicodedata
from decimal import Decimal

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
    """75000, for 7万5千."""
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
