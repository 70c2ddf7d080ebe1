import numpy as np
import pytest

from posttrain.evaluation.error_tokens import ErrorSpan, find, flags, rate_by_position

FLUENT = list(range(100, 130))


@pytest.mark.parametrize(
    ("tokens", "spans"),
    [
        (FLUENT, []),
        ([1], []),
        (FLUENT + [1, 0, 0, 0] * 4, []),  # a trillion
        (FLUENT * 2, []),  # the question said once again
        (FLUENT * 3, [(30, 90)]),
        (FLUENT + [7] * 17 + FLUENT, [(31, 47)]),
        ([*FLUENT, *[1, 2, 3, 4, 5] * 6, 1, 2], [(35, 62)]),
    ],
)
def test_loops(tokens, spans):
    assert find(tokens, [-0.5] * len(tokens)) == [ErrorSpan("repeated", *span) for span in spans]


def test_a_loop_whose_numbers_vary_counts_only_if_it_never_ended():
    lines = [token for number in range(200, 212) for token in (*range(15), number)]
    tokens, logprobs = FLUENT + lines, [-0.5] * 222
    (span,) = find(tokens, logprobs, cut_off=True)
    assert (span.kind, span.end) == ("repeated", 222)
    assert 30 + 16 <= span.start <= 30 + 2 * 16
    assert find(tokens, logprobs) == []
    assert find(list(range(111)) * 2, logprobs, cut_off=True) == []


def test_one_surprise_is_not_garbled_but_a_run_of_them_is():
    assert find(FLUENT, [-0.5] * 10 + [-20] + [-0.5] * 19) == []
    assert find(FLUENT, [0] * 20 + [-5.5] * 10) == [ErrorSpan("garbled", 20, 30)]


def test_rate_by_position():
    responses = [flags([ErrorSpan("repeated", 16, 70)], 80), np.zeros(32, dtype=bool)]
    assert rate_by_position(responses) == {"0-31": 0.25, "32-63": 1.0, "64-127": 6 / 16}
