import asyncio
import sys
import textwrap

import pytest

from posttrain.core.errors import UserError
from posttrain.rewards import Attempt, Scores, load_reward


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, function=":f"):
        path = tmp_path / "reward.py"
        path.write_bytes(textwrap.dedent(source).lstrip("\n").encode())
        return load_reward(f"{path}{function}")

    return load


def attempt(response="8", answer="8", prompt="5 + 3?", **columns):
    return Attempt(prompt, response, (4, 5), answer, columns)


def test_a_trl_function_gets_what_trl_passes(load, caplog):
    reward = load("""
        def f(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **kwargs):
            assert (prompts, completions) == (["5 + 3?"] * 2, ["8", "9"])
            assert completion_ids == [[4, 5], [4, 5]] and kwargs == {"note": ["x", None]}
            log_metric("length", 1)
            log_metric(name="length", value=2)
            log_extra("parsed", completions)
            return [n * trainer_state.global_step / trainer_state.max_steps for n in level]
    """)
    scores = reward([attempt(level=2, note="x"), attempt("9", level=4)], step=1, max_steps=4)
    assert scores == Scores([0.5, 1.0], [], {"length": 1.5})
    assert "'parsed' is not recorded" in caplog.text


def test_chat_prompts_give_message_completions(load):
    reward = load("""
        def f(completions, solution):
            return [c == [{"role": "assistant", "content": s}] for c, s in zip(completions, solution)]
    """)
    chat = [{"role": "user", "content": "5 + 3?"}]
    assert reward([attempt(prompt=chat), attempt("9", prompt=chat)], 0, 1).values == [1.0, 0.0]


def test_a_missing_column_is_named(load):
    with pytest.raises(UserError, match=r"takes tests, but the data's columns are: level"):
        load("def f(completions, tests, **kwargs): ...")([attempt(level=1)], 0, 1)


def test_only_finite_numbers_are_scores(load):
    reward = load("""
        import numpy
        def f(**kwargs):
            return [None, float("nan"), float("-inf"), "1", [1], 10**400, True, numpy.float32(0.5)]
    """)
    scores = reward([attempt()] * 8, 0, 1)
    assert scores.values == [None] * 6 + [1.0, 0.5]
    assert len(scores.failures) == 6
    assert scores.failures[1] == "the function returned nan"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return [1.0]", "the function returned 1 scores for 2 responses"),
        ("return 1.0", "the function returned 1.0, not a list of scores"),
        ("return {}['key']", "reward.py, line 2: KeyError: 'key'"),
        ("raise SystemExit(3)", "reward.py, line 2: SystemExit: 3"),
    ],
)
@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_failed_batch_says_why(load, keyword, body, reason):
    scores = load(f"{keyword} f(completions):\n    {body}")([attempt()] * 2, 0, 1)
    assert scores == Scores([None, None], [reason] * 2, {})


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_one_bad_verl_sample_spares_the_rest(load, keyword):
    source = f"""
        {keyword} compute_score(data_source, solution_str, ground_truth, extra_info=None):
            assert data_source == "sums"
            right = int(solution_str) == ground_truth
            return {{"score": right * extra_info.pop("weight"), "acc": right, "pred": solution_str}}
    """
    row = {"data_source": "sums", "reward_model": {"ground_truth": 8}, "extra_info": {"weight": 2}}
    scores = load(source, "")([attempt(response, **row) for response in ("8", "x", "9")], 0, 1)
    assert scores.values == [2.0, None, 0.0]
    assert scores.failures[0].startswith("reward.py, line 3: ValueError")
    assert scores.metrics == {"acc": 0.5}
    assert row["extra_info"] == {"weight": 2}


@pytest.mark.parametrize(
    "source",
    [
        "def f(solution_str, ground_truth, method='strict'): return solution_str == ground_truth",
        "def f(solution_strs, ground_truths, **k): return [s in ground_truths for s in solution_strs]",
    ],
)
def test_verl_functions_work_on_other_data(load, source):
    assert load(source)([attempt(), attempt("9")], 0, 1).values == [1.0, 0.0]


def test_async_calls_overlap_on_one_loop_even_inside_another(load):
    reward = load("""
        import asyncio
        both = asyncio.Barrier(2)
        async def f(solution_str):
            await asyncio.wait_for(both.wait(), 30)
            return 1
    """)

    async def notebook():
        return reward([attempt()] * 2, 0, 1)

    assert reward([attempt()] * 2, 0, 1).values == asyncio.run(notebook()).values == [1.0, 1.0]


def test_printing_goes_to_standard_error(load, capfd):
    reward = load("""
        import os
        print("loading")
        def f(solution_str):
            print("python")
            return os.write(1, b"native")
    """)
    reward([attempt()], 0, 1)
    print("ours")
    out, err = capfd.readouterr()
    assert out == "ours\n"
    assert all(word in err for word in ("loading", "python", "native"))


def test_a_file_as_people_write_it(load, tmp_path):
    (tmp_path / "reward_test_sibling.py").write_text("BONUS = 3")
    lines = [
        "\ufefffrom __future__ import annotations",
        "import dataclasses",
        "@dataclasses.dataclass",
        "class Scorer:",
        "    scale: int",
        "    def __call__(self, completions):",
        "        from reward_test_sibling import BONUS",
        "        return [BONUS * self.scale]",
        "f = Scorer(2)",
        "if __name__ == '__main__': raise SystemExit",
    ]
    assert load("\r\n".join(lines))([attempt()], 0, 1).values == [6.0]


def test_the_digest_follows_the_file(load):
    first, same, edited = (load(f"def f(solution_str): return {n}") for n in (1, 1, 2))
    assert first.digest == same.digest != edited.digest
    assert edited([attempt()], 0, 1).values == [2.0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(completions): ...", "no function 'f'. It defines: g"),
        ("\nx = 1\nimport no_such_package", "line 2: ModuleNotFoundError"),
        ("def f(:", "line 1: SyntaxError"),
        ("raise SystemExit", "line 1: SystemExit"),
        ("f = 3", "not a function"),
        ("def f(text, gold): ...", r"cannot call f\(text, gold\)"),
        ("def f(completions, /): ...", "cannot call"),
        ("def f(solution_str, judge): ...", "takes judge"),
    ],
)
def test_an_unusable_file_is_refused_at_load(load, source, message):
    with pytest.raises(UserError, match=message):
        load(source)


@pytest.mark.parametrize("name", ["absent.py:f", "absent.py", ""])
def test_a_missing_file_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="Cannot read the reward file"):
        load_reward(str(tmp_path / name))
