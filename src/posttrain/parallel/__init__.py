"""One command run by several processes. Nothing here imports torch until a launcher has started several."""

from posttrain.parallel.joining import current_team, in_team, was_launched
from posttrain.parallel.team import LEADER, Delegate, Team

__all__ = ["LEADER", "Delegate", "Team", "current_team", "in_team", "was_launched"]
