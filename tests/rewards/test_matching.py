import pytest

from posttrain.rewards import grade_choice, grade_exact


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
    assert grade_exact(response, gold).correct is correct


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
    grade = grade_choice(response, "B", ["cat", "dog", "fish"])
    assert (grade.extracted, grade.correct) == (letter, letter == "B")
