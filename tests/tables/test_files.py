import csv
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from posttrain.core.errors import UserError
from posttrain.core.limits import MAX_NESTING, MAX_ROW_CHARACTERS
from posttrain.tables import json_rows, read_rows
from posttrain.tables import text as text_module

ROWS = [{"question": "Zoë’s 2, and 3?", "answer": "5"}, {"question": "Half of 8?", "answer": "4"}]
CSV = 'question,answer\n"Zoë’s 2, and 3?",5\nHalf of 8?,4\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JSON = json.dumps(ROWS, ensure_ascii=False, indent=2)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(name, **options))

    return write_and_read


def values(rows):
    return [row.values for row in rows]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.JSON", JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encoding_line_ends_and_gzip_change_nothing(read, name, text, encoding, line_end):
    content = text.replace("\n", line_end).encode(encoding)
    assert values(read(name, content)) == ROWS
    assert values(read(name + ".gz", gzip.compress(content))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "question;answer\nZoë’s 2, and 3?;5\nHalf of 8?;4\n",
        "question\tanswer\nZoë’s 2, and 3?\t5\nHalf of 8?\t4",
        "sep=^\nquestion^answer\nZoë’s 2, and 3?^5\nHalf of 8?^4\n",
        ' question , answer\n "Zoë’s 2, and 3?", 5\nHalf of 8?, 4\n',
        "Autumn quiz,\n,\n" + CSV,
        "Exported:,today\n\n" + CSV,
        CSV.replace("\n", ",\n"),
        CSV.replace("\n", "\n  \n,\n"),
        CSV.replace("Half", "\ufeffquestion,answer\nHalf"),
    ],
)
@pytest.mark.parametrize("expected", [(), ("question", "answer")])
def test_spreadsheet_spellings(read, text, expected):
    assert values(read("a.csv", text, expected=expected)) == ROWS


def test_expected_names_tell_the_header_from_a_title_as_wide(read, caplog):
    assert values(read("a.csv", "Quiz, autumn\n" + CSV, expected=["Question"])) == ROWS
    assert "line 2 is the header" in caplog.text


def test_one_column_keeps_its_commas(read):
    rows = read("a.csv", "prompt\nAdd 2, then 3\nAdd 4, then 5\n", expected=["prompt"])
    assert values(rows) == [{"prompt": "Add 2, then 3"}, {"prompt": "Add 4, then 5"}]


def test_unnamed_index_and_short_rows(read):
    assert values(read("a.csv", ",x,y\n0,1,2\n1,3,4\n2,5\n")) == [
        {"column_1": "0", "x": "1", "y": "2"},
        {"column_1": "1", "x": "3", "y": "4"},
        {"column_1": "2", "x": "5", "y": ""},
    ]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_only_unquoted_cells_lose_their_padding(read, line_end):
    text = 'a,b,c,d\n  x" y\t,  "  ""p"",\n q ", \xa0z\xa0 ," r "\n'.replace("\n", line_end)
    (row,) = read("a.csv", text)
    assert (row.values, row.storage) == (
        {"a": 'x" y', "b": '  "p",\n q ', "c": "\xa0z\xa0", "d": " r "},
        "cells",
    )


@pytest.mark.parametrize("shape", ["%s", "[%s]"])
def test_json_values_are_those_of_pythons_json(read, shape):
    numbers = "1, 1.0, 1E2, -0.0, 1e400, NaN, -Infinity, 123456789012345678901234, 0.12345678901234567890"
    text = rf'{{"a": [{numbers}], "\u0000b": " NaN,]\r\n\ud83d \ud83d\ude00 "}}'
    (row,) = read("a.json", shape % text)
    assert (repr(row.values), row.storage) == (repr(json.loads(text)), "json")


def test_windows_1252_is_reported_once(read, caplog):
    read("a.jsonl", JSONL.encode("cp1252"))
    assert caplog.text.count("Windows-1252") == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", JSONL),
        ("a.txt", JSONL),
        ("a.jsonl", JSON),
        ("a.json", JSON.replace("}\n]", "},\n\n]")),
        ("a.json", json.dumps(ROWS).replace("}]", "}, ]")),
        ("a.json", json.dumps({"version": 1.25, "tags": ["a"], "data": ROWS, "meta": {"b": [{}]}})),
        ("a.json", json.dumps({"data": ROWS}, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ],
)
def test_json_shapes(read, name, text):
    assert values(read(name, text)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("a.csv", 'sep=,\nTitle\nq,a\n"two\nlines",1\n\nx,2\n', ["a.csv line 4", "a.csv line 7"]),
        ("a.jsonl", '\n{"a": 1}\n\n{"a": 2}', ["a.jsonl line 2", "a.jsonl line 4"]),
        ("a.json", JSON, ["a.json row 1", "a.json row 2"]),
    ],
)
def test_rows_know_their_place(read, name, text, places):
    assert [row.where for row in read(name, text)] == places


@pytest.mark.parametrize("length", [4085, 4086, 4087, 8182, 20_000])
def test_long_json_lines_under_a_json_name(read, length):
    rows = read("a.json", (json.dumps({"ab": "x" * length}) + "\n") * 2)
    assert [row.where for row in rows] == ["a.json line 1", "a.json line 2"]


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": range(600), "x": pa.array([0.1] * 599 + [None], pa.float32())}), path)
    rows = list(read_rows(path))
    assert (rows[0].values, rows[-1].values) == ({"n": 0, "x": 0.1}, {"n": 599, "x": None})
    assert rows[-1].where == f"{path} row 600"


BROKEN = [
    ("a.jsonl", JSONL + '{"question": "cut', "line 3: not valid JSON.*ends too soon"),
    ("a.jsonl", '{"a": 1\n{"a": 2}\n', "line 1: .*ends too soon"),
    ("a.jsonl", JSONL + "{'a': 1}", "line 3: .*printed Python"),
    ("a.jsonl", JSONL + r'{"a": "\sqrt2"}', "line 3: .*Double each backslash"),
    ("a.jsonl", JSONL + "[1, 2]", "line 3: a row must be an object"),
    ("a.jsonl", '{"a": 1},\n{"a": 2}', "line 1: .*trailing comma"),
    ("a.jsonl", "```json\n" + JSONL, "line 1: .*code fence"),
    ("a.jsonl", '{"a": ' + "9" * 5000 + "}", "line 1: a number has too many digits"),
    ("a.jsonl", JSONL.encode() + JSONL.encode("cp1252"), "line 3: .*mixed or unknown encoding"),
    ("a.jsonl", JSONL.encode("cp1252") + JSONL.encode(), "line 3: .*mixed or unknown encoding"),
    ("a.json", "[\n" + '{"a": 1},\n' * 9000 + '{"a": oops}]', "line 9002: .*oops"),
    ("a.json", '[{"a": 1},\n{"a": 2}', "line 2: .*ends too soon"),
    ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "more than one list of rows: 'train' and 'test'"),
    ("a.json", '{"question": {"0": "x"}, "answer": {"0": 1}}', "orient='records'"),
    ("a.json", "[]", "has no rows"),
    ("a.json", " \n", "has no rows"),
    ("a.json", '[\n{"a": "é"},\n{"a": None}]', "line 3: .*printed Python"),
    ("a.json", r'[{"a": "\sqrt2"}]', "line 1: .*Double each backslash"),
    ("a.json", '[{"a": ' + "9" * 5000 + "}]", "line 1: a number has too many digits"),
    ("a.arrow", b"ARROW1 cut", "cannot be read as Arrow"),
    ("a.arrow", b"", "cannot be read as Arrow"),
    ("a.csv", CSV + "Add 1, then 2,3\n", "line 4: the row has 3 cells, but the header has 2"),
    ("a.csv", CSV + '"Add 1,3\nmore,4\n', "line 4: a cell opens with a double quote"),
    ("a.csv", "a,b,a\n1,2,3\n", "line 1: the header has 2 columns named 'a'"),
    ("a.csv", "q,a\nСколько,1\n".encode("cp1251"), "line 2: .*unknown encoding"),
    ("a.csv", "q,a\n", "has no rows"),
    ("a.csv", "", "has no rows"),
    ("a.csv", CSV.encode("utf-16")[:-1], "damaged or cut short"),
    ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "damaged or cut short"),
    ("a.xlsx", b"PK\x03\x04rest", "Excel workbook"),
    ("a.jsonl", "version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ("a.parquet", b"PAR1 cut", "cannot be read as Parquet"),
    ("a.yaml", "a: 1", "cannot read .yaml files"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_broken_files_name_the_place_and_cause(read, name, content, message):
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "before", "filler", "after"),
    [
        ("a.jsonl", '{"a": "', "x", '"}'),
        ("a.json", '[{"a": "', "x", '"}]'),
        ("a.csv", "a,b\n", "x", ",1"),
        ("a.csv", 'a,b\n"', "x" * 99 + "\n", '",1'),
    ],
)
def test_huge_rows_are_refused(read, name, before, filler, after):
    with pytest.raises(UserError, match="longer than the limit"):
        read(name, before + filler * (MAX_ROW_CHARACTERS // len(filler) + 1) + after)


@pytest.mark.parametrize(("name", "wrapper"), [("a.jsonl", "%s"), ("a.json", "[%s]")])
def test_nesting_limit(read, name, wrapper):
    def nested(levels):
        return wrapper % ('{"a":' * levels + "1" + "}" * levels)

    assert len(read(name, nested(MAX_NESTING))) == 1
    for levels in (MAX_NESTING + 1, 100_000):
        with pytest.raises(UserError, match="nested deeper"):
            read(name, nested(levels))


def test_a_json_array_is_streamed(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"data": [{"text": "x" * 2000}] * 4000}))
    tracemalloc.start()
    count = sum(1 for _ in read_rows(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < path.stat().st_size / 4


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.text('",]\\')
)


@given(
    rows=st.lists(st.dictionaries(st.text(), SCALARS | st.lists(SCALARS)), min_size=1, max_size=4),
    chunk=st.integers(1, 20),
    indent=st.sampled_from([None, 1]),
)
def test_json_reads_alike_wherever_a_chunk_ends(tmp_path_factory, rows, chunk, indent):
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(json.dumps({"version": 1.5e300, "rows": rows}, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        patch.setattr(text_module, "_BLOCK", chunk)
        assert values(read_rows(path)) == rows


CELLS = st.text('ab,;|\t "\né', min_size=1).filter(str.strip)


@given(cells=st.lists(st.tuples(CELLS, CELLS), min_size=1), separator=st.sampled_from(",;\t"))
def test_what_the_csv_module_quotes_reads_back(tmp_path_factory, cells, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("question", "answer"), *cells])
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(text.getvalue().encode())
    assert values(read_rows(path, expected=["question"])) == [{"question": q, "answer": a} for q, a in cells]
