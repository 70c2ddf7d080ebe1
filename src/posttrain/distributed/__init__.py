"""One command run by several processes. Nothing here imports torch until a launcher has started several."""

from posttrain.distributed.process_group import (
    RANK_ZERO,
    ProcessGroup,
    RankZeroResource,
    current_group,
    in_process_group,
    was_launched,
)

__all__ = [
    "RANK_ZERO",
    "ProcessGroup",
    "RankZeroResource",
    "current_group",
    "in_process_group",
    "was_launched",
]
