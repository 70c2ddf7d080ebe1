"""The order of the data is a function of the seed and the epoch, so a resumed run needs no more."""

import functools
from array import array
from collections.abc import Sequence

import numpy as np


@functools.lru_cache(maxsize=2)
def epoch_order(rows: int, seed: int, epoch: int, shuffle: bool) -> Sequence[int]:
    return (
        array("q", np.random.default_rng([seed, epoch]).permutation(rows).tobytes())
        if shuffle
        else range(rows)
    )
