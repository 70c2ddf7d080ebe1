"""What is left of a score once length is accounted for."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROWS_PER_TERM = 4


def residuals(scores: ArrayLike, prompt_tokens: ArrayLike, response_tokens: ArrayLike) -> NDArray[np.float64]:
    """log(score), less its least-squares fit to the log of each length and the square of the response's.

    NaN where a score is missing, and everywhere if the rows are too few to fit.
    """
    values, prompt, response = (
        np.asarray(each, dtype=float) for each in (scores, prompt_tokens, response_tokens)
    )
    known, result = values > 0, np.full(len(values), np.nan)
    lengths = np.log(response[known])
    terms = np.column_stack([np.ones_like(lengths), lengths, lengths**2, np.log(prompt[known])])
    if len(terms) >= _ROWS_PER_TERM * terms.shape[1]:
        logs = np.log(values[known])
        result[known] = logs - terms @ np.linalg.lstsq(terms, logs)[0]
    return result
