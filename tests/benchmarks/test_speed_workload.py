import pytest

from benchmarks.speed import contenders, rewards
from benchmarks.speed.machine import Machine
from benchmarks.speed.workload import Workload, make_batches, vary
from posttrain.core.errors import UserError

STANDARD = Workload("model", threads=1)


def test_repeats_take_consecutive_problems(sums, tiny_tokenizer):
    batches = make_batches(sums, tiny_tokenizer, STANDARD, repeats=2)
    assert [prompt.answer for prompt in batches[1].prompts] == ["5", "6", "7", "8"]
    assert tiny_tokenizer.decode(batches[0].prompts[2].token_ids) == "<user> what is 2 plus 1 <assistant>"


def test_long_prompts_end_in_their_question_and_start_differently(sums, tiny_tokenizer):
    (batch,) = make_batches(sums, tiny_tokenizer, vary(STANDARD, "long-prompts"), repeats=1)
    assert [len(prompt.token_ids) for prompt in batch.prompts] == [512] * 4
    assert batch.prompts[3].question.endswith("\n\nwhat is 3 plus 1")
    assert len({tuple(prompt.token_ids[:4]) for prompt in batch.prompts}) == 4


def test_too_few_problems_are_refused(sums, tiny_tokenizer):
    with pytest.raises(UserError, match="need 40 problems, and the data has 12"):
        make_batches(sums, tiny_tokenizer, vary(STANDARD, "many-samples"), repeats=1)


def test_patterns_select_contenders():
    chosen = contenders.select(["step/lean", "*/w8a8"])
    assert [each.name for each in chosen] == ["sample/w8a8", "decode/w8a8", "step/lean"]
    with pytest.raises(UserError, match="No contender matches 'vllm'"):
        contenders.select(["step/*", "vllm"])


def test_every_comparison_names_a_contender_of_the_same_task():
    tasks = {each.name: each.task for each in contenders.CONTENDERS}
    assert all(tasks[rival] == each.task for each in contenders.CONTENDERS for rival in each.against)


@pytest.mark.parametrize(("flag", "runs"), [("avx2", False), ("avx512_bf16", True), ("FEAT_BF16", True)])
def test_bf16_runs_only_on_bf16_units(flag, runs):
    (generate,) = contenders.select(["sample/generate-bf16"])
    assert (generate.reason_to_skip(Machine("processor", [flag], 2, 8)) is None) == runs


def test_the_worst_case_reward_has_no_ties():
    completions = ["It is 4.", [{"role": "assistant", "content": "It is 4."}], "It is 5.", "It is 5."]
    assert rewards.correct(completions, ["4"] * 4) == [1, 1, 0, 0]
    assert len(set(rewards.never_equal(completions, ["4"] * 4))) == 4
