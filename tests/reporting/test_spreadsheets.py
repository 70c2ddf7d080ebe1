import pytest

from posttrain import UserError
from posttrain.tables import read_rows, write_rows


def rows_of(path, cell):
    path.write_text(f"question,answer\none,fine\ntwo,{cell}\n")
    return list(read_rows(path))


@pytest.mark.parametrize("out", ["copy.csv", "converted.tsv"])
@pytest.mark.parametrize("cell", ["=1+1", '"=A1,B1"', "@SUM(A1)", "+HYPERLINK(A1)", "-2+cmd|x!A0"])
def test_no_formula_is_written_for_a_spreadsheet(tmp_path, cell, out):
    rows = rows_of(tmp_path / "in.csv", cell)
    with pytest.raises(UserError, match=r"in\.csv line 3, column 'answer': .* End --out in \.jsonl"):
        write_rows(rows, tmp_path / out)
    assert not (tmp_path / out).exists()
    write_rows(rows, tmp_path / "out.jsonl")
    assert [row.values for row in read_rows(tmp_path / "out.jsonl")] == [row.values for row in rows]


@pytest.mark.parametrize(("cell", "for_people"), [("- an item (a b)", True), ("-3", True), ("=1+1", False)])
def test_other_copies_stay_letter_for_letter(tmp_path, cell, for_people):
    write_rows(rows_of(tmp_path / "in.csv", cell), tmp_path / "out.csv", for_people=for_people)
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "in.csv").read_bytes()
