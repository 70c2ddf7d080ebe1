import pytest

from posttrain.core.errors import UserError
from posttrain.tables import MISSING, Row, lookup, parse_roles

ROW = Row({"Final Answer ": 1, "a.b": 2, "a": {"b": 3, "C": [{"d": 4}, {"d": 5}]}, "null": None}, "a line 1")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("final_answer", 1),
        ("a.b", 2),
        ("a.c.0.d", 4),
        ("a.c.-1.d", 5),
        ("null", None),
        ("a.c.2.d", MISSING),
        ("null.x", MISSING),
    ],
)
def test_lookup(name, value):
    assert lookup(ROW, name) == value


def test_names_that_differ_only_in_case_need_the_exact_one():
    row = Row({"Answer": 1, "ANSWER": 2}, "a line 1")
    assert lookup(row, "ANSWER") == 2
    with pytest.raises(UserError, match="'Answer' and 'ANSWER' could both be"):
        lookup(row, "answer")


def test_parse_roles():
    assert parse_roles(["Prompt = d=1024"], ["prompt", "answer"]) == {"prompt": "d=1024"}


@pytest.mark.parametrize("columns", [["prompt"], ["prompt="], ["text=a"], ["prompt=a", "prompt=b"]])
def test_bad_roles(columns):
    with pytest.raises(UserError, match="--column"):
        parse_roles(columns, ["prompt", "answer"])
