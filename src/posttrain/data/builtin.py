"""Data sets that need no file: `builtin:NAME`, `builtin:NAME:train` and `builtin:NAME:test`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from posttrain.core.errors import UserError
from posttrain.data.arithmetic import word_problems


@dataclass(frozen=True)
class Builtin:
    generate: Callable[[Literal["train", "test"]], list[dict[str, str]]]
    prompt_format: str
    defaults: Mapping[str, object]


_BUILTINS = {
    "arithmetic": Builtin(
        word_problems, "Question: {question}\nAnswer:", {"stop": ("\n",), "max_new_tokens": 16, "lr": 1e-5}
    ),
}


def find_builtin(
    source: str, default_split: Literal["train", "test"]
) -> tuple[Builtin, Literal["train", "test"]] | None:
    """The builtin and split that `source` names, or None for any other kind of source."""
    if not source.startswith("builtin:"):
        return None
    name, _, split = source.removeprefix("builtin:").partition(":")
    if name not in _BUILTINS or split not in ("", "train", "test"):
        known = ", ".join(f"builtin:{n}, builtin:{n}:train, builtin:{n}:test" for n in _BUILTINS)
        raise UserError(f"{source}: no such builtin data set. Choose one of {known}.")
    return _BUILTINS[name], "test" if (split or default_split) == "test" else "train"
