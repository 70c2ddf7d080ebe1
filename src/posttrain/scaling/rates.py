"""Turns training, as a law counts it, into steps, prompts and seconds at the pace of the measured runs."""

from posttrain.scaling.law import Law
from posttrain.scaling.points import Points, nearest

_GROWS_WITH_SIZE = ("flops", "seconds")


def rate(law: Law, points: Points, role: str, params: float | None) -> float | None:
    """How much of `role` goes with one unit of the law's progress; None if no run says.

    A size that has not been run takes its nearest neighbour's, with costs in proportion to size.
    """
    points = points.having(role)
    if not len(points):
        return None
    scale = 1.0
    if params is not None and points.has("params"):
        points = points.where(points.size_index == nearest(points.sizes, params))
        power = (role in _GROWS_WITH_SIZE) - (law.progress in _GROWS_WITH_SIZE)
        scale = (params / points["params"][0]) ** power
    return float(points[role].sum() / points[law.progress].sum() * scale)


def problems_available(points: Points) -> float | None:
    """The size of the training set, which shows once every run has been through it."""
    known = points.having("prompts").having("unique_prompts")
    if not len(known):
        return None
    repeated = known["unique_prompts"][known["unique_prompts"] < 0.95 * known["prompts"]]
    return (
        float(repeated.max()) if len(repeated) and repeated.max() == known["unique_prompts"].max() else None
    )
