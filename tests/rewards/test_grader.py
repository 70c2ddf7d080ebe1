import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.core.errors import UserError
from posttrain.rewards import Grade, gold_answer, grade

RIGHT = [
    ("**73**", 73),
    ("#### 1,080", "1080"),
    ("It costs $18.00.", 18),
    ("so she has **18** left", "18"),
    ("She makes **$18** in 2 days.", 18),
    (" 5 + 3 = 8", 8),
    (" 5+3=8 apples for 2 boys.", 8),
    (" 8 apples", 8),
    (" Tom has 8 apples left.", 8),
    ("Tom has 8 apples left!", 8),
    ("So each of the 4 boys gets 2 marbles.", 2),
    ("Tom has 8 apples left after giving away 3.", 8),
    ("After giving away 3, 5 apples are left.", 5),
    ("He had 12. 5 are left.", 5),
    ("Tom has 8 more than 3.", 8),
    ("It is 42, not 41.", 42),
    (" 8\nTom had 5 apples and got 3 more.", 8),
    (" 8. Tom had 5 and got 3.", 8),
    ("5 + 3 = 8\n8 + 2 = 10", 10),
    ("5 apples + 3 apples = 8 apples", 8),
    ("1. Add 5 and 3.\n2. That makes 8.\n3. Done.", 8),
    ("#### Step 1: add\n5 + 3 = 8\n#### 2. Check\nSo there are 8.", 8),
    ("Answer: Tom starts with 5 apples.\nHe gets 3 more, so he has 8.", 8),
    ("The answer is 8, because 5 and 3 make it.", 8),
    ("The answer is 8 apples for the 2 boys.", 8),
    ("Answer: The answer is 8", 8),
    ("**Final Answer:** 8\n\nThat took 3 steps.", 8),
    ("The answer is:\n\n$$8$$", 8),
    ("<think>41 or 43?</think><answer>42</answer>", 42),
    ("2 * 9 = $<<2*9=18>>18\nA: 18", "2 * 9 = <<2*9=18>>18\n#### 18"),
    ("18", r"So it is $\boxed{18}$ dollars."),
    (r"\boxed{41}. Wait, that is wrong: \boxed{42}", 42),
    (r"The answer is 41. Actually the answer is 42.", 42),
    (r"Put it in \boxed{}: \boxed{x = 42}", 42),
    ("Let us see.\nProblem: add 5 and 3.\n\\boxed{8}", 8),
    # A question of the model's own making follows.
    ("#### 42\n\nQuestion: Tom has 3 cats and 4 dogs. How many pets?\nAnswer: 7\n#### 7", 42),
    ("#### 42\n\nTom has 3 cats and 4 dogs. How many pets?\n3 + 4 = \\boxed{7}\n#### 7", 42),
    ("#### 42\n\nTom has 3 cats and", 42),
    ("#### 42\n\nFind the sum of 3 and 4.\n#### 7", 42),
    (" 40 + 2 = 42\nQ: What is 3 + 4?\nA: 7", 42),
    (" He has 42. Question: What is 3 + 4? Answer: 7", 42),
    (" He has 42.\nTom has 3 cats. How many legs have they?", 42),
    # Ways to write a number.
    ("It is -5.", -5),
    ("The change is −$5", "-5"),
    ("It is negative 5", -5),
    ("3/4", 0.75),
    ("It is 1/2 or 0.5", "0.5"),
    (r"The answer is $\dfrac{3}{4}$.", "0.75"),
    (r"\boxed{-\frac34}", "-3/4"),
    ("She needs 2 1/2 cups.", 2.5),
    ("2½", 2.5),
    (r"\boxed{1\frac{4}{5}}", "9/5"),
    ("0.333333", "1/3"),
    ("0.3", 0.1 + 0.2),
    ("25%", 25),
    ("That is 25 percent.", 0.25),
    ("0.25", r"25\%"),
    (r"\boxed{\$32,\!348}", 32348),
    (r"\boxed{1{,}000}", 1000),
    ("It costs €1.5 million.", 1_500_000),
    ("He earns $15/hour.", 15),
    ("It weighs 5kg", 5),
    (r"\boxed{15\text{ cm}^2}", 15),
    (r"The answer is $15\mbox{ cm}^2$.", 15),
    (r"\boxed{\frac {1} {2}}", 0.5),
    ("She makes $18 every 2 days", 18),
    ("Josh drops 3 balls when he trips, leaving 7 - 3 = 4", 4),
    ("90", r"90^\circ"),
    (r"\boxed{2 \times 10^{-7}}", 2e-7),
    ("5", "x=5"),
    # Words and options.
    ("Paris", "paris"),
    ("The capital is Paris.", "Paris"),
    (r"\boxed{\text{an ellipse}}", r"\text{ellipse}"),
    ("Yes, it is.", "yes"),
    ("No.\nIt cannot be done.", "no"),
    ("The answer is (B).", "B"),
    ("B) 42", "(B)"),
    ("B. Paris", "B"),
    ("A square fits, so I choose C because D is too small.", "C"),
    (r"\boxed{\textbf{(C)}\ 12}", r"\text{(C)}"),
]

WRONG = [
    ("41 or 42", 42),
    ("2e-7", "1e-7"),
    ("0.0000002", "0.0000001"),
    ("0.33", "1/3"),
    ("123457.000000", 123456),
    ("-42", 42),
    ("420", 42),
    ("4.2", 42),
    ("1/0", 1),
    ("5 million", 5),
    ("It is not 42.", 42),
    ("The answer is not 42", 42),
    ("It is more than 42.", 42),
    ("x > 42", 42),
    ("5 + 3", 3),
    ("5 + 3", 8),
    ("5 apples + 3 apples", 3),
    ("5 + 3 =", 3),
    ("2 + 3 = 5 +", 5),
    (r"\boxed{23 \times 17}", 391),
    ("The answer is 3x", 3),
    (r"\boxed{y = 5}", "x = 5"),
    ("He has 42, so the answer is 41.", 42),
    (" 41\nQuestion: What is 40 + 2?\nAnswer: 42", 42),
    ("I do not know.\nQuestion: What is 40 + 2?\nAnswer: 42", 42),
    ("It is not Paris.", "Paris"),
    ("It is London or it is Paris.", "Paris"),
    ("London, Paris", "Paris"),
    ("Paris.\nLondon.", "Paris"),
    ("Yes, no", "yes"),
    ("A or B", "A"),
    ("The answer is A, B, C", "C"),
    ("A. 3\nB. 4", "A"),
    ("A. 3\nB. 4", "B"),
    ("It is not B.", "B"),
]

HEDGES = [
    "{a} or {b}",
    "{a}, {b}",
    "{a} {b}",
    "{a}\n{b}",
    "- {a}\n- {b}",
    "{a} and {b}",
    "{a}-{b}",
    "between {a} and {b}",
    "{a} to {b} apples",
    "{a} apples, {b} apples",
    "Tom has {a} apples or maybe {b} apples.",
    "{a} (or {b})",
    "**{a}** or **{b}**",
    "**{a}** or {b}",
    "It is {a}. It is {b}.",
    "Tom has {a}. Or maybe {b}.",
    "{a}. It could also be {b}.",
    "5 + 3 = {a} or 5 + 3 = {b}",
    "5 + 3 = {a}, {b}",
    "5 + 3 = {a}\n5 + 3 = {b}",
    "The answer is {a} or {b}.",
    "The answer is {a}, {b}.",
    "The answer is {a}. Or perhaps {b}.",
    "The answer is {a}. The answer is {b}.",
    "#### {a}\n#### {b}",
    "#### {a} #### {b}",
    "A: {a}\nB: {b}",
    r"\boxed{{{a}}} \boxed{{{b}}}",
    r"\boxed{{{a}, {b}}}",
    r"\boxed{{{a} \text{{ or }} {b}}}",
    r"\boxed{{x={a}, x={b}}}",
    r"$\boxed{{{a}}}$ or {b}",
]


@pytest.mark.parametrize(("response", "gold"), RIGHT)
def test_right_answers_are_accepted(response, gold):
    assert grade(response, gold).correct


@pytest.mark.parametrize(("response", "gold"), WRONG)
def test_wrong_answers_are_rejected(response, gold):
    assert not grade(response, gold).correct


@pytest.mark.parametrize("hedge", HEDGES)
def test_a_hedge_earns_neither_candidate(hedge):
    response = hedge.format(a=41, b=42)
    assert not grade(response, 41).correct
    assert not grade(response, 42).correct


PIECES = ["1", "2", "3", " ", " ", "\n", ". ", ", ", "=", "**", "or", "#### ", "The answer is ", "wait", "?"]


@given(st.lists(st.sampled_from([*PIECES, r"\boxed{1}", r"\boxed{2}", "Question:"]), max_size=12))
def test_no_response_is_right_for_two_golds(pieces):
    assert sum(grade("".join(pieces), gold).correct for gold in (1, 2, 3, 12, 23)) <= 1


@given(st.integers(-(10**20), 10**20), st.integers(1, 999))
def test_numbers_are_compared_exactly(top, bottom):
    assert grade(f"She has {top:,} coins.", top).correct
    assert not grade(f"She has {top + 1:,} coins.", top).correct
    assert grade(rf"\boxed{{\frac{{{top}}}{{{bottom}}}}}", str(Fraction(top, bottom))).correct


@pytest.mark.parametrize("response", ["", " \n", "I cannot say.", r"\boxed{}", "####", "What is 40 + 2?"])
def test_a_response_without_an_answer_says_so(response):
    assert grade(response, 42) == Grade(correct=False, extracted=None, timed_out=False)


def test_a_wrong_answer_is_still_reported():
    assert grade("It costs $17.", 18) == Grade(correct=False, extracted="17", timed_out=False)


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ("3 + 4 = 7\n#### 1,080", "1,080"),
        ("#### Working\nSo $\\boxed{\\frac{1}{2}}$.", r"\frac{1}{2}"),
        ("Add them. The answer is 7.", "7"),
        (" 18 ", "18"),
        (0, "0"),
    ],
)
def test_final_answer(gold, expected):
    assert gold_answer(gold) == expected


@pytest.mark.parametrize("gold", ["", "  ", "Working.\n#### ", r"\boxed{}", "$ $", float("nan"), None])
def test_an_empty_gold_is_refused(gold):
    assert gold_answer(gold) == ""
    with pytest.raises(UserError, match="gold answer is empty"):
        grade("42", gold)


@pytest.mark.parametrize(
    "unit",
    ["9", "1,", "1 ", " ", "\n", "*", "{", r"\boxed{", r"\text{", "#### ", "answer is ", "a ", "<<", "("],
)
def test_degenerate_repetition_is_wrong_and_finishes(unit):
    for gold in (7, "Paris", "B"):
        assert not grade("So " + unit * (20_000 // len(unit)) + "x", gold).correct


def test_plain_numbers_need_no_engine():
    cases = RIGHT + WRONG + [(hedge.format(a=1, b=2), 1) for hedge in HEDGES]
    script = f"""
import subprocess, sys
from posttrain.rewards import grade
subprocess.Popen = None
for response, gold in {cases!r}:
    grade(response, gold)
assert not {{"sympy", "torch", "numpy"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
