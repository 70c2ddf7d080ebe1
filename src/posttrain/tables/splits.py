"""Chooses the training or test part of a source whose files, sheets or splits are named."""

import re
from collections.abc import Collection
from typing import Literal

Split = Literal["train", "test"]

# Each split's names, best first: a validation part stands in where there is no test part.
_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "validation", "valid", "val", "dev", "eval"),
}
SPLIT_NAMES = (*_NAMES["train"], *_NAMES["test"])


def split_named_in(text: str) -> str | None:
    """The last split name among the words of a path, such as "test" in `data/test-00000.parquet`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return next((word for word in reversed(words) if word in SPLIT_NAMES), None)


def choose_split(available: Collection[str], wanted: Split | None) -> str | None:
    """The available part to read, or None if the user has to say."""
    if wanted is None:
        return next(iter(available)) if len(available) == 1 else None
    return next((name for name in _NAMES[wanted] if name in available), None)
