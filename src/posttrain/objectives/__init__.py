"""RL objectives, as pure functions of tensors: an advantage, a ratio, a clip and an aggregation."""

from posttrain.objectives.catalogue import OBJECTIVES
from posttrain.objectives.objective import Loss, Objective
from posttrain.objectives.responses import Responses, Totals

__all__ = ["OBJECTIVES", "Loss", "Objective", "Responses", "Totals"]
