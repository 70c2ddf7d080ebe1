"""Rows streamed from a Hugging Face Hub data set, named as `OWNER/NAME[:CONFIG][:SPLIT]`."""

import importlib
import re
from collections.abc import Iterator

from posttrain.core.errors import UserError
from posttrain.core.words import counted
from posttrain.tables.row import Row
from posttrain.tables.splits import SPLIT_NAMES, Split, choose_split

HUB_PREFIX = "hf:"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:/]*))?(?::([^:/]+))?")


def read_hub(source: str, default_split: Split | None) -> Iterator[Row]:
    parsed = HUB_ID.fullmatch(source.removeprefix(HUB_PREFIX))
    if not parsed:
        raise UserError(f"{source}: write a Hub data set as OWNER/NAME[:CONFIG][:SPLIT].")
    name, config, split = parsed.groups("")
    if not split and config in SPLIT_NAMES:
        config, split = "", config

    neither = f"{source}: no such file or folder, and"
    try:
        datasets = importlib.import_module("datasets")
        load_dataset = datasets.load_dataset  # a local folder named `datasets` imports, but lacks this
    except (ImportError, AttributeError):
        raise UserError(
            f"{neither} reading it from the Hub needs the `datasets` package: run `pip install datasets`."
        ) from None
    try:
        parts = load_dataset(name, config or None, streaming=True)
    except Exception as error:  # `datasets` has no common base for missing, gated and unreachable
        raise UserError(
            f"{neither} it could not be loaded from the Hub: {error}\n"
            f"Check the id and your connection. To name a config, write {name}:CONFIG."
        ) from error

    chosen = split or choose_split(parts, default_split)
    if chosen not in parts:
        choices = ", ".join(f"{name}:{config}:{part}" for part in parts)
        raise UserError(f"{source} has no {split or default_split or 'single'} split. Name one of {choices}.")
    place, number = f"{name}:{config}:{chosen}", 0
    try:
        for number, values in enumerate(parts[chosen], 1):
            yield Row(values, f"{place} row {number}", storage="arrow")
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{place} could not be streamed from the Hub after {counted(number, 'row')}: {error}\n"
            "Check your connection, or download the data set and name its folder."
        ) from error
