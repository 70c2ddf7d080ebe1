import pytest

from posttrain.rewards import grade


@pytest.mark.parametrize(
    ("response", "gold", "correct"),
    [
        (" Yes.", "yes", True),
        ("The left lung", "Left lung", True),
        ("Answer: two\nbecause", "2", True),
        ("X-ray", "x ray", True),
        ("1,000", "1000", True),
        ("A", "a", True),
        ("yes or no", "yes", False),
        ("not red", "red", False),
        ("1.5", "15", False),
        ("-3", "3", False),
        ("", "no", False),
    ],
)
def test_exact_match(response, gold, correct):
    assert grade(response, gold, match="exact").correct is correct


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        *[
            (each, "B")
            for each in (
                "B",
                " (B)",
                "b.",
                "B. dog",
                "**B**",
                "Answer: B",
                "It barks, so the answer is B.",
                "A dog",
            )
        ],
        *[(each, None) for each in ("", "A or B", "A bird", "D", "So the answer is A or B")],
    ],
)
def test_multiple_choice(response, letter):
    result = grade(response, "B", choices=["cat", "dog", "fish"])
    assert (result.extracted, result.correct) == (letter, letter == "B")


@pytest.mark.parametrize("match", ["auto", "math", "exact", "choice"])
def test_every_match_reads_the_same_marks_and_no_thoughts(match):
    for response in ("<think>A?</think>\nK", "<answer>K</answer>", r"\boxed{\text{K}}", "A. no\nAnswer: K"):
        assert grade(response, "K", match=match).correct
    for response in ("<think>The answer is K.", "<think>The answer is K.</think>"):
        assert grade(response, "K", match=match).extracted is None
    assert grade("The answer is K.", "K", match=match, thinking=True).extracted is None
    assert grade("Hm.</think>K", "K", match=match, thinking=True).correct


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("2023-05-02", "It opened on May 2, 2023.", "The answer is 2016"),
        ("04/02/2022", "4/2/2022", "08/04/2022"),
        ("14:30", "It leaves at 2:30 pm.", "7:15"),
        ("1.2.10", "Use v1.2.10 instead.", "1.2.1"),
        ("555-0142", "Call 555-0142.", "413"),
        ("AB-123", "The code is ab-123.", "BA-123"),
        ("02134", "02134", "2134"),
        ("(9)", "The answer is -9", "The answer is 9"),
        (r"So $\boxed{2}$ or $\boxed{-6}$.", "The roots are -6 and 2.", r"\boxed{-6}"),
        ("21", "3×7=21。答えは２１個です。", "答えは20または21です。"),
        ("26", "২০ + ৬ = ২৬। উত্তর হল ২৬টি।", "উত্তর হল ২৫।"),
        ("75000", "一共是7万5千元。", "一共是7万元。"),
        (r"z \leq 1", r"Thus $z \le 1$ is what we need.", r"Thus $z \le 2$ is what we need."),
        ('{"a": 1, "b": [true]}', '```json\n{"b":[true],"a":1.0}\n```', '{"a": 1, "b": [true],}'),
        ('{"a": true}', 'Here it is: {"a":true}', '{"a": 1}'),
        ("[1, 2]", "[1,2]", "[1, 2"),
        ("café noir", "cafe\u0301\xa0noir\r\n", "cafe noir"),
        ("J", "Vitamin C does not help, so I choose (J).", "I think it is I or J."),
    ],
)
def test_each_kind_of_gold(gold, right, wrong):
    assert grade(right, gold).correct
    assert not grade(wrong, gold).correct
