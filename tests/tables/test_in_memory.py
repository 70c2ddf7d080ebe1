import copy
import datetime

import numpy as np
import pytest
from PIL import Image

import posttrain
from posttrain.core import objects
from posttrain.tables import read_rows

ROWS = [
    {
        "question": "Two and two?",
        "answer": 4,
        "share": 0.1,
        "tags": [1, 2],
        "at": "2024-05-06T07:08:09",
        "extra": {"a": 1},
    },
    {"question": "No idea?", "answer": None, "share": 2.0, "tags": [], "at": None, "extra": {"b": "x"}},
]
NATIVE = [
    ROWS[0] | {"at": datetime.datetime(2024, 5, 6, 7, 8, 9)},
    ROWS[1],
]


def as_numpy():
    first = {"answer": np.int64(4), "share": np.float32(0.1), "tags": np.array([1, 2])}
    return [ROWS[0] | first | {"at": np.datetime64(ROWS[0]["at"], "ns")}, ROWS[1] | {"answer": np.nan}]


def as_pandas():
    frame = pytest.importorskip("pandas").DataFrame(NATIVE, index=[7, 3])
    return frame.astype({"share": "float32"})


def as_polars():
    polars = pytest.importorskip("polars")
    return polars.DataFrame(NATIVE, schema_overrides={"share": polars.Float32})


def as_dataset():
    return pytest.importorskip("datasets").Dataset.from_list(NATIVE).with_format("numpy")


def values_of(table, split=None):
    with objects.holding({"data": table}) as given:
        return [row.values for row in read_rows(given["data"], split=split)]


@pytest.mark.parametrize(
    "make", [as_numpy, as_pandas, lambda: as_pandas().set_index("question"), as_polars, as_dataset]
)
def test_an_object_reads_as_the_same_rows_in_jsonl_do(make, jsonl):
    table = make()
    assert repr(values_of(table)) == repr(ROWS)  # which also tells 4 from 4.0
    assert posttrain.check(table).digest == posttrain.check(jsonl(ROWS)).digest


def test_a_frame_backed_by_arrow_keeps_its_short_floats():
    frame = pytest.importorskip("pandas").DataFrame({"share": [0.1, None]}, dtype="float32[pyarrow]")
    assert values_of(frame) == [{"share": 0.1}, {"share": None}]


def test_a_dataset_dict_gives_the_split_and_its_images_as_their_files(tmp_path, jsonl):
    datasets = pytest.importorskip("datasets")
    Image.radial_gradient("L").save(path := tmp_path / "disc.jpg")
    rows = [{"question": "What is it?", "answer": "A disc", "image": str(path)}]
    inline = [rows[0] | {"image": {"bytes": path.read_bytes(), "path": None}}]
    parts = datasets.DatasetDict(
        train=datasets.Dataset.from_list(inline), validation=datasets.Dataset.from_list(rows)
    ).cast_column("image", datasets.Image())
    assert values_of(parts, "test") == rows
    assert posttrain.check(parts).digest == posttrain.check(jsonl(rows)).digest
    with pytest.raises(posttrain.UserError, match=r"no single split.*train, validation"):
        values_of(parts)


def test_the_rows_share_nothing_with_the_callers():
    rows = copy.deepcopy(ROWS)
    values_of(rows)[0]["tags"].clear()
    assert rows == ROWS


def test_grade_takes_rows():
    result = posttrain.grade([{"response": "It is 4", "answer": 4}, {"response": "5", "answer": 4}])
    assert [each.correct for each in result.results] == [True, False]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([], "python:data has no rows"),
        (["What is 2 + 2?"], r"python:data\[0\] is of type str"),
        ([ROWS[0], ROWS[0] | {"tags": {1}}], r"python:data\[1\]: 'tags' holds a value of type set"),
        ((row for row in ROWS), "python:data is a stream"),
        ({"question": ["a"]}, "python:data is of type dict"),
    ],
)
def test_anything_else_is_refused(table, message):
    with pytest.raises(posttrain.UserError, match=message):
        posttrain.rl(model="unread", data=table, dry_run=True)
