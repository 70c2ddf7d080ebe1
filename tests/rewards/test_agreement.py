"""The figures of docs/grading.md. Run with -s to see them."""

import json
import random

import pytest

from posttrain.rewards import grade


def rows(shared_data, name):
    return [json.loads(line) for line in (shared_data / "math" / name).read_text().splitlines()]


def share(label, outcomes):
    print(f"\n{label}: {sum(outcomes)} of {len(outcomes)}")
    return sum(outcomes) / len(outcomes)


def test_agrees_with_the_gsm8k_authors(shared_data):
    agreed = [
        grade(row["response"], row["answer"]).correct == row["is_correct"]
        for row in rows(shared_data, "gsm8k_graded_responses.jsonl")
    ]
    assert share("GSM8K responses, agreed", agreed) >= 0.995


def test_reads_gsm8k_solutions_without_their_answer_line(shared_data):
    accepted = [
        grade(row["answer"].partition("####")[0], row["answer"]).correct
        for row in rows(shared_data, "gsm8k_test.jsonl")
    ]
    assert share("GSM8K solutions without ####, accepted", accepted) >= 0.9


def test_accepts_math500_solutions(shared_data):
    accepted = [grade(row["solution"], row["answer"]).correct for row in rows(shared_data, "math500.jsonl")]
    assert share("MATH-500 solutions, accepted", accepted) >= 0.99


@pytest.mark.slow
def test_rejects_math500_solutions_to_other_problems(shared_data):
    problems = rows(shared_data, "math500.jsonl")
    answers = [row["answer"] for row in problems]
    random.Random(0).shuffle(answers)
    accepted = [
        grade(row["solution"], answer).correct
        for row, answer in zip(problems, answers, strict=True)
        if answer != row["answer"]
    ]
    assert share("MATH-500 shuffled, accepted", accepted) <= 0.005
