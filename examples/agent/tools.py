"""A staff directory with two tools. Every entry follows from its name, so nothing needs to be stored."""

import random

_FIRST = "Ada Ben Chen Dana Eli Farah Gus Hana Ivan Jo Kofi Lena Max Nia Omar Pia"
_LAST = "Adams Berg Costa Diaz Evans Fox Gray Hill Ito Jones Khan Lee Moss Nash Ortiz Park"
NAMES = [f"{first} {last}" for first in _FIRST.split() for last in _LAST.split()]


def colleagues(name: str) -> dict:
    """Get the names of a person's manager and mentor.

    Args:
        name: Their full name.
    """
    _require_known(name)
    manager, mentor = random.Random(name).sample([each for each in NAMES if each != name], 2)
    return {"manager": manager, "mentor": mentor}


def room_of(name: str) -> int:
    """Get the number of a person's room.

    Args:
        name: Their full name.
    """
    _require_known(name)
    return 100 + 77 * NAMES.index(name) % len(NAMES)


def _require_known(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"Nobody is called {name}.")
