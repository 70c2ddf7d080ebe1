import pytest

from posttrain.train.rl_metrics import warnings

HEALTHY = {"reward": 0.6, "entropy": 1.0, "equal_groups": 0.3, "cut_off": 0.1, "error_token_rate": 0.01}


@pytest.mark.parametrize(
    ("change", "kind", "remedy"),
    [
        ({"reward": 0.1}, "reward", "lower --lr"),
        ({"entropy": 0.1}, "entropy", "--temperature"),
        ({"equal_groups": 0.9}, "equal", "--group-size"),
        ({"cut_off": 0.7}, "cut_off", "--max-new-tokens"),
        ({"error_token_rate": 0.4}, "errors", "--quant"),
    ],
)
def test_each_collapse_has_a_remedy(change, kind, remedy):
    found = warnings([HEALTHY] * 6 + [HEALTHY | change] * 5)
    assert list(found) == [kind] and remedy in found[kind]
    assert warnings([HEALTHY] * 10 + [HEALTHY | change]) == {}


def test_noisy_rewards_are_no_collapse():
    rewards = [0.1, 0.4, 0.2, 0.5, 0.3, 0.0, 0.3, 0.0, 0.2, 0.0]
    assert warnings([HEALTHY | {"reward": reward} for reward in rewards]) == {}
