"""Reads a file's text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.files import WESTERN, codec_named, detect_encoding
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.tables.row import too_large

logger = logging.getLogger(__name__)

_BLOCK = 1 << 16
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or end its name in .xlsx",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. End its name in .xls",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"PAR1\x15": "Parquet. Unpack it if it is compressed, and end its name in .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Almost any bytes fit Windows-1252, so the guess is refused where it gives what no Western text holds.
_GARBLED = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}"  # Ã©, from UTF-8 that is damaged or mixed
    rb"|[\xc0-\xff]{4}"  # Ñêîëüêî, from another script
    rb"|[\xa3\xaf][a-z]?[\xe0-\xff]|[A-Za-z][a-z][\xb3\xb9\xbf][a-z\xe0-\xff]"  # £ódŸ and Wa³êsa
)
_GUESSED = "%s is not UTF-8; guessing Windows-1252, which gives %r. If that is wrong, %s."
_NAME_IT = "name its encoding, as in --encoding cp1250 or --encoding shift_jis"


def read_lines(path: Path, *, encoding: str | None = None, lossy: bool = False) -> Iterator[str]:
    """Whole lines, with every kind of line end as "\\n". If `lossy`, bytes that are no text become U+FFFD."""
    for number, line in enumerate(read_pieces(path, MAX_ROW_CHARACTERS, encoding=encoding, lossy=lossy), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{path} line {number}")
        yield line


def first_lines(path: Path, count: int, encoding: str | None = None) -> list[str]:
    """The first lines that are not blank, for telling formats apart. Long ones lose their middle."""
    lines, line, size = [], "", 0
    for piece in read_pieces(path, _BLOCK, encoding=encoding, lossy=True):
        line, size = line[:_BLOCK] + line[_BLOCK:][-_BLOCK:] + piece, size + len(piece)
        if size > MAX_ROW_CHARACTERS:
            break
        if line.endswith("\n"):
            if line.strip():
                lines.append(line.strip())
            if len(lines) == count:
                return lines
            line = ""
    return [*lines, line.strip()] if line.strip() else lines


def read_pieces(path: Path, size: int, *, encoding: str | None = None, lossy: bool = False) -> Iterator[str]:
    """Yields lines. A line longer than `size` may come in pieces, so that it is never held whole."""
    unfinished: list[str] = []
    length = 0
    for text in _decoded(path, encoding, lossy):
        for piece in io.StringIO(text):
            if unfinished or piece[-1] != "\n":
                unfinished.append(piece)
                length += len(piece)
                if piece[-1] != "\n" and length <= size:
                    continue
                piece, unfinished, length = "".join(unfinished), [], 0
            yield piece.removeprefix("\ufeff")  # on any line: files get joined with `cat`
    if unfinished:
        yield "".join(unfinished).removeprefix("\ufeff")


def _decoded(path: Path, named: str | None, lossy: bool) -> Iterator[str]:
    """Each block's text. ASCII reads alike in most encodings, so the choice waits for a block with more."""
    errors = "replace" if lossy else "strict"
    codec = codec_named(named) if named else "utf-8"
    decoder = codecs.getincrementaldecoder(codec)(errors)
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    is_chosen = bool(named) and codec.startswith("utf")
    is_guess, is_said, line = False, False, 1

    def refusal(read: bytes) -> UserError:
        number = line + line_ends.decode(read.decode(codec, "replace"), True).count("\n")
        trouble = f"does not fit --encoding {named}" if named else "is in a mixed or unknown encoding"
        return UserError(f"{path} line {number}: the text {trouble}. Save it all as UTF-8, or {_NAME_IT}.")

    for block, following in pairwise(chain(_blocks(path), [b"", b""])):
        if not is_chosen and (not block.isascii() or b"\0" in block):
            is_chosen, found = True, detect_encoding(block + following)
            if found and (found != WESTERN or not (named or lossy)):
                if named and not lossy:
                    logger.warning("%s is %s, so --encoding is not used for it.", path, found.upper())
                codec, decoder, named = found, codecs.getincrementaldecoder(found)(errors), None
                is_guess = found == WESTERN
        if is_guess and (garbled := _GARBLED.search(block)):
            as_utf8 = block.decode("utf-8", "replace").partition("\ufffd")[0].encode()
            raise refusal(block[: max(garbled.start(), 0 if is_said else len(as_utf8))])
        try:
            text = decoder.decode(block, not block)
        except UnicodeError as error:
            if not block:
                raise EOFError("it ends within a character") from None
            raise refusal(block[: getattr(error, "start", 0)]) from None
        if is_guess and not is_said and (word := re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)):
            is_said = True
            logger.warning(_GUESSED, path, word[0], _NAME_IT)
        text = line_ends.decode(text, not block)
        line += text.count("\n")
        yield text


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        binary = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        for signature, what in _NOT_TEXT.items():
            if binary.peek(64).startswith(signature):
                raise UserError(f"{path} is {what}.")
        while block := binary.read(_BLOCK):
            yield block
