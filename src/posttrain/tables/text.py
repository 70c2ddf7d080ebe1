"""A file's text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_ROW_CHARACTERS
from posttrain.tables.row import too_large

logger = logging.getLogger(__name__)

_GLANCE = 4096
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"PAR1\x15": "Parquet. Unpack it if it is compressed, and end its name in .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# The `surrogateescape` handler turns each byte that is not UTF-8 into one of these characters.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_UTF8_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has an accent here and there. A run of them is another script in its own code page.
_NOT_WINDOWS_1252 = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def read_lines(path: Path, *, lossy: bool = False) -> Iterator[str]:
    """Whole lines, with every kind of line end as "\\n". If `lossy`, bytes that are no text become U+FFFD."""
    for number, line in enumerate(read_pieces(path, MAX_ROW_CHARACTERS + 1, lossy=lossy), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{path} line {number}")
        yield line


def first_lines(path: Path, count: int) -> list[str]:
    """The first lines that are not blank, for telling formats apart. Long ones lose their middle."""
    lines, line = [], ""
    for piece in islice(read_pieces(path, _GLANCE, quiet=True), MAX_ROW_CHARACTERS // _GLANCE):
        line = line[:_GLANCE] + line[_GLANCE:][-_GLANCE:] + piece
        if line.endswith("\n"):
            if line.strip():
                lines.append(line.strip())
            if len(lines) == count:
                return lines
            line = ""
    return [*lines, line.strip()] if line.strip() else lines


def read_pieces(path: Path, size: int, *, quiet: bool = False, lossy: bool = False) -> Iterator[str]:
    """Lines, with those longer than `size` in several pieces."""
    line = 1
    seen_utf8 = seen_windows = False
    with path.open("rb") as file:
        binary = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        encoding = _encoding(binary.peek(64), path)
        errors = "replace" if lossy else "surrogateescape" if encoding == "utf-8" else "strict"
        with io.TextIOWrapper(binary, encoding, errors) as text:
            while piece := text.readline(size):
                if not piece.isascii():
                    stray = _STRAY_BYTE.search(piece)
                    seen_utf8 = seen_utf8 or bool(_UTF8_CHARACTER.search(piece))
                    if (seen_utf8 and (stray or seen_windows)) or _NOT_WINDOWS_1252.search(piece):
                        raise UserError(
                            f"{path} line {line}: the text is in a mixed or unknown encoding. "
                            "Save the whole file as UTF-8."
                        )
                    if stray:
                        if not (seen_windows or quiet):
                            logger.warning("%s line %d is not UTF-8; reading it as Windows-1252.", path, line)
                        seen_windows = True
                        piece = piece.encode("utf-8", errors).decode("cp1252")
                line += piece.endswith("\n")
                yield piece.removeprefix("\ufeff")  # on any line: files get joined with `cat`


def _encoding(start: bytes, path: Path) -> str:
    for signature, what in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {what}.")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1:4:2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[0:4:2] == b"\0\0" else "utf-8"
