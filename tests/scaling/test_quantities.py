import math

import pytest

from posttrain import UserError
from posttrain.scaling.quantities import parse, short, unit_of


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *((text, 7e9) for text in ("7B", "7b", "7 B", "7e9", "7.0E+09", "7,000,000,000", "7.000.000.000")),
        *(
            (text, 7e9)
            for text in ("7 000 000 000", "7\u202f000\u202f000\u202f000", "7_000_000_000", "7 billion")
        ),
        ("360M", 360e6),
        ("1,5B", 1.5e9),
        ("1,5E+09", 1.5e9),
        ("1,024", 1024),
        ("0,978", 0.978),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("45%", 0.45),
        ("45,5 %", 0.455),
        ("−.5", -0.5),
    ],
)
def test_numbers_as_people_write_them(text, number):
    assert parse(text) == number


def test_one_mark_before_three_digits_goes_by_what_is_measured_and_by_the_table():
    assert parse("3,125", count=False) == 3.125
    assert parse("1.024") == 1.024
    assert parse("1.024", decimal_comma=True) == 1024
    assert parse("1,024", decimal_comma=True) == 1.024


@pytest.mark.parametrize(
    "cell", [None, "", " ", "NaN", "n/a", "-", "#DIV/0!", "inf", float("inf"), 10**400, "1e999"]
)
def test_placeholders_are_absent(cell):
    assert math.isnan(parse(cell))


@pytest.mark.parametrize("cell", ["about 3", "1.2.3", "1,2,3", "7X", "1 2", True, [1]])
def test_anything_else_is_refused(cell):
    with pytest.raises(UserError, match="is not a number"):
        parse(cell)


def test_units_in_headings():
    assert unit_of("Model Size (B)") == ("Model Size", 1e9)
    assert unit_of("FLOPs (1E21)") == ("FLOPs", 1e21)
    assert unit_of("accuracy [%]") == ("accuracy", 0.01)
    assert unit_of("loss (test)") == ("loss (test)", 1)


def test_sizes_are_shown_as_they_are_spoken():
    assert [short(size) for size in (134_515_008, 999_999_999, 1.5e9, 512)] == ["135M", "1B", "1.5B", "512"]
