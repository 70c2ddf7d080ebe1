import json

import pytest

from posttrain.core.errors import UserError
from posttrain.data import Response, load_responses


def test_every_row_is_kept_in_order(tmp_path, caplog):
    path = tmp_path / "a.csv"
    path.write_text("Completion,Gold\nit is 18,18.0\n,7\nno idea,\n")
    assert load_responses(str(path)) == [
        Response("it is 18", "18", 0, f"{path} line 2"),
        Response("", "7", 1, f"{path} line 3"),
        Response("no idea", None, 2, f"{path} line 4"),
    ]
    assert "No gold answer in 1 of 3 rows" in caplog.text


@pytest.mark.parametrize(
    ("written", "read"),
    [(None, ""), (18.0, "18"), (["a"], "a"), ([{"role": "assistant", "content": "a"}], "a")],
)
def test_response_forms(tmp_path, written, read):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"answer": written, "truth": 1}))
    [record] = load_responses(str(path), ["response=answer", "answer=truth"])
    assert (record.response, record.answer) == (read, "1")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "answer": 1}, "--column response=NAME"),
        ({"response": ["a", "b"], "answer": 1}, "line 1: .*one response"),
    ],
)
def test_unreadable_responses(tmp_path, row, message):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(row))
    with pytest.raises(UserError, match=message):
        load_responses(str(path))


def test_public_responses(shared_data):
    records = load_responses(str(shared_data / "math" / "gsm8k_graded_responses.jsonl"))
    assert (len(records), records[0].answer, records[0].response[-5:]) == (1600, "18", "A: 26")
