"""What users' code does to its process stays there, and files in packages load."""

import pytest

from posttrain.rewards import Attempt, load_reward


def attempts(*responses):
    return [Attempt("?", response, (1,), None, {}) for response in responses]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("os._exit(3)", "status 3"), ("os.kill(os.getpid(), 9)", "signal 9"), ("time.sleep(999)", "within 2 s")],
)
def test_a_crash_or_hang_costs_one_response_and_the_state(tmp_path, fault, reason):
    (tmp_path / "r.py").write_text(
        "import os, time\nseen = []\ndef f(solution_str):\n    os.chdir('/')\n    seen.append(1)\n"
        f"    if solution_str == 'bad': {fault}\n    return len(seen)"
    )
    reward = load_reward(f"{tmp_path}/r.py:f", timeout=2)
    scores = reward(attempts("a", "b", "bad", "c"), 0, 1)
    assert scores.values == [1, 2, None, 1] and reason in scores.failures[0]
    assert reward(attempts("d"), 1, 1).values == [2]


def test_a_package_loads_by_path_or_name_and_its_modules_are_in_the_digest(tmp_path, monkeypatch):
    (package := tmp_path / "scoring").mkdir()
    (package / "__init__.py").write_text("from .rules import f")
    (package / "rules.py").write_text("def f(solution_str):\n    from .limits import N\n    return N")
    monkeypatch.chdir(tmp_path)
    loaded = []
    for number, spec in ((1, "scoring/rules.py:f"), (2, "scoring/rules.py:f"), (3, "scoring.rules:f")):
        (package / "limits.py").write_text(f"N = {number}")
        loaded.append(load_reward(spec))
        assert loaded[-1](attempts("a"), 0, 1).values == [number]
    assert len({each.digest for each in loaded}) == 3 and len({each.released_digest for each in loaded}) == 1
