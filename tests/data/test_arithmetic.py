import re

import pytest

from posttrain.core.errors import UserError
from posttrain.data.builtin import read_builtin, word_problems

TAKING_AWAY = re.compile(r"loses|gives \d+ to|How many more|takes out|are left|gave away")


def underlying_sum(row):
    """Read from the wording, as a pupil would."""
    a, b = map(int, re.findall(r"\d+", row["question"]))
    return ("-", a, b) if TAKING_AWAY.search(row["question"]) else ("+", min(a, b), max(a, b))


@pytest.mark.parametrize(("split", "count"), [("train", 4000), ("test", 300)])
def test_problems_are_distinct_balanced_and_rightly_answered(split, count):
    rows = word_problems(split)
    assert len({row["question"] for row in rows}) == len(rows) == count
    assert sum(underlying_sum(row)[0] == "+" for row in rows) == count // 2
    for row in rows:
        sign, a, b = underlying_sum(row)
        assert int(row["answer"]) == (a + b if sign == "+" else a - b)
        assert all(0 < number < 25 for number in (a, b, int(row["answer"])))


def test_no_sum_is_in_both_splits():
    train, test = ({underlying_sum(row) for row in word_problems(split)} for split in ("train", "test"))
    assert len(test) > 80
    assert not train & test


def test_rows_repeat_exactly():
    assert word_problems("test") == word_problems("test")


@pytest.mark.parametrize("source", ["builtin:arithmetics", "builtin:arithmetic:dev", "builtin:"])
def test_unknown_builtin_lists_the_known_ones(source):
    with pytest.raises(UserError, match="Choose one of builtin:arithmetic"):
        read_builtin(source, "train")
