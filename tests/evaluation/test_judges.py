"""Reward models, and reasoning-gym's tasks."""

from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.config import EvalSettings
from posttrain.core import objects
from posttrain.data import load_problems
from posttrain.evaluation.problems import open_user_code
from posttrain.rewards import Attempt
from tests import tiny


def save_reward_model(folder, base, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=tiny.END)
    model.to(torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)


def nothing(completions, **kwargs):
    """As an object, it keeps the other rewards in this process, which has imported their libraries."""
    return [0.0] * len(completions)


@pytest.mark.parametrize(
    ("template", "beside"),
    [("chat", [nothing]), ("plain", [nothing]), pytest.param("chat", [], marks=pytest.mark.slow)],
)
def test_a_reward_model_scores_as_it_does_in_transformers(tiny_model, tmp_path, template, beside):
    base, folder = tiny_model(chat=True), tmp_path / "judge"
    model, tokenizer = save_reward_model(folder, base), AutoTokenizer.from_pretrained(base)
    job = {"model": base, "data": [{"prompt": "Hello"}], "out": tmp_path / "run", "template": template}
    job |= {"reward": [folder, *beside], "prompts_per_step": 1, "group_size": 3, "max_new_tokens": 5}
    posttrain.rl(**job, steps=1)
    for each in tiny.lines_of(tmp_path / "run/samples.jsonl"):
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": each["response"]}]
        text = (
            tokenizer.apply_chat_template(turns, tokenize=False)
            if template == "chat"
            else "Hello" + each["response"]
        )
        expected = model(**tokenizer(text, return_tensors="pt")).logits[0, 0].item()
        assert each["rewards"]["judge"] == pytest.approx(expected, abs=1e-5)
    save_reward_model(folder, base, seed=1)
    with pytest.raises(UserError, match="--reward"):
        posttrain.rl(**job, steps=2)


def test_a_model_with_no_scoring_head_is_refused(tiny_model):
    with pytest.raises(UserError, match="no trained scoring head"):
        posttrain.eval(model=tiny_model(), data=[{"prompt": "Hi"}], reward=[tiny_model(), nothing])


@pytest.fixture
def gym():
    return pytest.importorskip("reasoning_gym")


def scores_of(source, answer_to):
    """Returns the task's first problems, and our rewards for the responses that `answer_to` gives them."""
    problems = load_problems(source, split="test", need_answers=False).problems
    attempts = [
        Attempt(each.prompt, answer_to(each.columns), [], each.answer, each.columns) for each in problems
    ]
    with ExitStack() as cleanup:
        given = cleanup.enter_context(objects.holding({"reward": ["gym", nothing]}, ["reward"]))
        _, reward = open_user_code(EvalSettings(model="m", data=source, **given), cleanup)
        return problems, reward(attempts, 0, 0).values


@pytest.mark.parametrize("task", ["word_sorting", "countdown", "simple_integration", "n_queens"])
def test_a_task_is_judged_by_its_own_scorer(gym, task):
    _, right = scores_of(
        f"gym:{task}:size=2", lambda row: f"<think>1</think> So: <answer>{row['answer']}</answer>"
    )
    problems, wrong = scores_of(f"gym:{task}:size=2", lambda row: "7")
    assert right == [1, 1] and max(wrong) < 1
    assert wrong == [gym.get_score_answer_fn(task)("7", each.columns) for each in problems]


@pytest.mark.parametrize("task", ["countdown", "spiral_matrix", "simple_integration"])
def test_an_answer_is_never_run_as_code(gym, task, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    problems, _ = scores_of(f"gym:{task}:size=1", lambda row: code)
    scores_of(f"gym:{task}:size=1", lambda row: repr(code))
    assert not (tmp_path / "ran").exists()
    gym.get_score_answer_fn(task)(code, problems[0].columns)  # Left to itself, the scorer does run it.
    assert (tmp_path / "ran").exists()


def test_options_reach_the_task_and_the_splits_share_no_question(gym):
    source = "gym:chain_sum:max_terms=2,max_digits=1,size=100"
    train, test = (
        {p.prompt for p in load_problems(source, split=split).problems} for split in ("train", "test")
    )
    assert train and test and not train & test
    assert all(sum(map(str.isdigit, each)) == 2 for each in train)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("gym:word_sortng", "Did you mean word_sorting"),
        ("gym:chain_sum:terms=2", "no option terms. It has .*max_terms"),
        ("gym:chain_sum:max_terms=0", "refuses these options"),
        ("gym:chain_sum:max_terms", "write the options as"),
    ],
)
def test_a_wrong_task_is_refused(gym, source, words):
    with pytest.raises(UserError, match=words):
        load_problems(source, split="train")


@pytest.mark.slow
def test_rl_takes_the_scorer_by_default(gym, tiny_model, tmp_path):
    source, sizes = (
        "gym:chain_sum:size=4",
        {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 4},
    )
    result = posttrain.rl(model=tiny_model(), data=source, eval_data=source, out=tmp_path / "run", **sizes)
    assert list(result.held_out.rewards) == ["gym"]
    with pytest.raises(UserError, match="its own scorer"):
        posttrain.eval(model=tiny_model(), data=[source, "builtin:arithmetic"])
