"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. A name like `~draft`, on which `Path.expanduser` raises, stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
