import datetime

import openpyxl
import pytest

from posttrain.core.errors import UserError
from posttrain.tables import own_suffix, read_rows, write_rows

NAMES = ["question", "answer"]


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (5, "5"),
        (12345678901234, "12345678901234"),
        (0.1 + 0.2, "0.3"),
        (1.2e21, "1.2e+21"),
        (True, "TRUE"),
        (None, ""),
        ("3.0", "3.0"),
        ("    return x\n\xa0 ", "    return x\n\xa0 "),
        (datetime.date(2024, 3, 1), "2024-03-01"),
        (datetime.datetime(2024, 3, 1, 9, 30), "2024-03-01 09:30:00"),
        (datetime.time(9, 30), "09:30:00"),
        (datetime.timedelta(hours=26, seconds=5), "26:00:05"),
    ],
)
def test_cells_are_text(workbook, value, text):
    (row,) = read_rows(workbook(one=[NAMES, ["Which?", value]]), expected=NAMES)
    assert (row.values, row.storage) == ({"question": "Which?", "answer": text}, "cells")


def test_a_title_a_margin_and_empty_rows_are_skipped(workbook, caplog):
    rows = [[], ["Autumn quiz"], [], NAMES, ["Two?", 2], [], ["Six?", 6]]
    path = workbook(one=[[None, *row] for row in rows])
    assert [(row.where, row.values) for row in read_rows(path)] == [
        (f"{path} row 5", {"question": "Two?", "answer": "2"}),
        (f"{path} row 7", {"question": "Six?", "answer": "6"}),
    ]
    assert "row 4 is the header" in caplog.text


def test_the_sheet_with_the_expected_columns_is_read_and_named(workbook, caplog):
    path = workbook(empty=[], notes=[["Read me"], ["first"]], sums=[NAMES, ["Two?", 2]])
    assert [row.values["answer"] for row in read_rows(path, split="train", expected=NAMES)] == ["2"]
    assert "reading the sheet 'sums', and leaving out 'notes'" in caplog.text


def test_sheets_named_for_splits_are_never_mixed(workbook):
    path = workbook(Test=[NAMES, ["Six?", 6]], Train=[NAMES, ["Two?", 2]])
    assert [next(read_rows(path, split=split)).values["answer"] for split in ("train", "test")] == ["2", "6"]
    with pytest.raises(UserError, match="has no train sheet"):
        next(read_rows(workbook(test=[NAMES, ["Six?", 6]], dev=[NAMES, ["Two?", 2]]), split="train"))


def test_an_empty_workbook(workbook):
    with pytest.raises(UserError, match="has no rows"):
        next(read_rows(workbook(one=[])))


def test_a_stray_cell_far_away_is_refused_before_it_fills_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["ZZ100000"] = "question", "x"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="ends at ZZ100000, over the limit"):
        next(read_rows(tmp_path / "a.xlsx"))


def test_a_workbook_beside_a_table_is_left_out_and_named(workbook, tmp_path, caplog):
    workbook(one=[NAMES, ["Two?", 2]])
    (tmp_path / "~$a.xlsx").write_bytes(b"Excel's lock")
    assert [row.values["answer"] for row in read_rows(tmp_path)] == ["2"]
    (tmp_path / "b.csv").write_text("question,answer\nSix?,6\n")
    assert [row.values["answer"] for row in read_rows(tmp_path)] == ["6"]
    assert "leaving out a.xlsx" in caplog.text


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_rows_are_written_with_their_spaces(workbook, tmp_path, suffix):
    rows = list(read_rows(workbook(one=[NAMES, ["Two? ", "    return 2"], ["Six?", 6]])))
    write_rows(rows, tmp_path / f"b{suffix}")
    assert [row.values for row in read_rows(tmp_path / f"b{suffix}")] == [
        {"question": "Two? ", "answer": "    return 2"},
        {"question": "Six?", "answer": "6"},
    ]
    assert own_suffix(rows[0]) == ".csv"
    with pytest.raises(UserError, match=r"read but not written.* End it in \.csv"):
        write_rows(rows, tmp_path / "b.xlsx")
