"""Finds out whether a launcher has started this process as one of several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from posttrain.parallel.team import Team

SIZE_VARIABLE = "WORLD_SIZE"

_team = Team()


def current_team() -> Team:
    return _team


@contextmanager
def in_team() -> Iterator[Team]:
    """Run a command with whichever processes `torchrun` or `accelerate launch` started beside this one."""
    global _team  # as torch.distributed's own group is: it is made once, and lasts until the process ends
    if _team.size == 1 and was_launched():
        from posttrain.parallel.group import Group

        _team = Group()
    with _team.working():
        yield _team


def was_launched() -> bool:
    # A cluster may set the size for a whole container. Only a launcher sets the local rank.
    return "LOCAL_RANK" in os.environ and os.environ.get(SIZE_VARIABLE, "1") != "1"
