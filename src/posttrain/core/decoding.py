"""Turns a file's bytes into text, for every reader of users' files."""

import codecs

from posttrain.core.errors import UserError

WESTERN = "cp1252"
"""The one code page that is guessed. Detectors confuse code pages with one another, as "£5" with "Ł5"."""

_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WESTERN)


def detect_encoding(sample: bytes) -> str | None:
    """A Unicode encoding, which is certain, or else `WESTERN`, which is a guess. None if it is no text."""
    import chardet

    return chardet.detect(sample, include_encodings=_CANDIDATES, compat_names=False)["encoding"]


def codec_named(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Python also has codecs that are not for text, such as hex.
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding {encoding!r} is not a known encoding. Write one such as utf-8, cp1250 or shift_jis."
        ) from None
    return codecs.lookup(encoding).name
