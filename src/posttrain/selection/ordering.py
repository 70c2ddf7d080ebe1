"""Orders rows by their vectors: towards a target, or away from each other. Orders are made lazily."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular
from scipy.special import entr

from posttrain.selection.store import Vectors

_CANDIDATES, _PICKS = 4096, 256
"""A round of `most_diverse` draws this many rows, and picks this many of them."""
_RIDGE = 0.1
_ROWS_AT_ONCE = 8192


def in_turn(similarities: Vectors) -> Iterator[int]:
    """From [rows, targets], lets each target in turn take the closest row that is left.

    By their best similarity alone, all the rows could go to the one target that has many near it.
    """
    left = np.array(similarities.T, dtype=np.float32, order="C")
    for turn in range(left.shape[1]):
        yield (row := int(left[turn % len(left)].argmax()))
        left[:, row] = -np.inf


def most_diverse(vectors: Vectors, rows: NDArray[np.intp], seed: int) -> Iterator[int]:
    """Orders `rows` so that each adds most to the span of the vectors before it. It yields their places.

    It is greedy in log det(ridge + XᵀX). For unit vectors that is highest where the effective rank is, at a
    flat spectrum, and it has an update of rank one. A large pool is searched a random part at a time.
    """
    random, is_left = np.random.default_rng(seed), np.ones(len(rows), bool)
    covariance = _RIDGE * np.eye(vectors.shape[1])
    while is_left.any():
        drawn = random.permutation(np.flatnonzero(is_left))[:_CANDIDATES]
        candidates = vectors[rows[drawn]].astype(np.float32)
        root = cholesky(covariance, lower=True).astype(np.float32)
        whitened = np.ascontiguousarray(solve_triangular(root, candidates.T, lower=True).T)
        gains = np.einsum("ij,ij->i", whitened, whitened)
        updates, picked = np.zeros((min(_PICKS, len(drawn)), len(drawn)), np.float32), []
        for turn, update in enumerate(updates):  # This is a pivoted Cholesky decomposition.
            picked.append(best := int(gains.argmax()))
            yield int(drawn[best])
            update[:] = (whitened @ whitened[best] - updates[:turn, best] @ updates[:turn]) / np.sqrt(
                1 + gains[best]
            )
            gains -= update**2
            gains[best] = -np.inf
        is_left[drawn[picked]] = False
        covariance += candidates[picked].T @ candidates[picked]


def effective_rank_of_set(vectors: Vectors, rows: NDArray[np.intp]) -> float:
    """The paper's measure, of the matrix whose rows are these vectors. Near copies count about once."""
    gram = np.zeros((vectors.shape[1],) * 2)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = vectors[rows[start : start + _ROWS_AT_ONCE]].astype(np.float64)
        gram += part.T @ part
    values = np.sqrt(np.linalg.eigvalsh(gram).clip(0))
    return float(np.exp(entr(values / values.sum()).sum()))
