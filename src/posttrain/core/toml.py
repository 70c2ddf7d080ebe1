"""Reads TOML files as editors on any system save them."""

import re
import tomllib
from pathlib import Path
from typing import Any

from posttrain.core.decoding import WESTERN, detect_encoding
from posttrain.core.errors import UserError

MAX_TOML_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    if len(raw) > MAX_TOML_BYTES:
        raise UserError(f"{path} is over {MAX_TOML_BYTES >> 20} MiB, too large for a settings file.")

    found = detect_encoding(raw)
    try:  # TOML is Unicode, and a wrong guess would change a prompt or a path.
        text = re.sub(r"\r\n?", "\n", raw.decode(found if found and found != WESTERN else "utf-8"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is neither UTF-8 nor UTF-16 text. Save it as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Settings are plain values or flat lists.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}. {_advice(text, str(error))}") from None


def _advice(text: str, error: str) -> str:
    """What copying from a web page or a chat leaves behind is hard to see, so it is named."""
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if line.lstrip().startswith("```"):
        return "Remove the Markdown code fence."
    if re.search(r"[^\S \t]", line):
        return "The line has a no-break or other special space. Type plain spaces."
    if re.search(r"= *\[? *[“”‘’„]", line):
        return "The line has curly quotes. Type straight ones."
    return "Write one `key = value` a line, with text in quotes (single quotes if it holds backslashes)."
