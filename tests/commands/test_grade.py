import json
import os
import subprocess
import sys

import pytest

import posttrain
from posttrain.cli import main


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "responses.csv"
    path.write_text("said,answer\nso she has **18** left,18\n#### 7,8\n#### 5,\n,42\n")
    return path


def test_one_response():
    assert posttrain.grade("so she has **18** left", "18").correct
    assert not posttrain.grade("#### 17", answer=18).correct
    assert posttrain.grade(response="#### 17", answer="18").extracted == "17"


def test_results_line_up_with_rows_and_a_row_with_no_gold_is_left_out(file, capfd):
    assert main(["grade", str(file), "--column", "response=said", "--json"]) == 0
    out, err = capfd.readouterr()
    printed = json.loads(out)
    assert (printed["rows"], printed["correct"], printed["accuracy"]) == (4, 1, 1 / 3)
    results = [(result["correct"], result["extracted"]) for result in printed["results"]]
    assert results == [(True, "18"), (False, "7"), (False, None), (False, None)]
    assert "line 4" in err


def test_the_function_is_the_command(file, capfd):
    result = posttrain.grade(file, column="response=said")
    assert result == posttrain.grade(file=str(file), column=["response=said"])
    assert main(["grade", str(file), "--column", "response=said"]) == 0
    assert capfd.readouterr().out == f"{result}\n"
    assert str(result).splitlines() == [
        "1 of 3 correct: 33.3% (90% interval 7.8% to 74.6%)",
        "Gave no answer, so wrong: 1",
        "Had no gold answer, so left out: 1",
    ]


def test_a_file_with_no_gold_answer_is_refused(file):
    file.write_text("response,answer\n1,\n")
    with pytest.raises(posttrain.UserError, match="--column answer=NAME"):
        posttrain.grade(file)


@pytest.mark.parametrize(("arguments", "message"), [([], "FILE"), (["absent.jsonl"], "absent.jsonl")])
def test_a_missing_file_exits_with_2(arguments, message, capfd):
    assert main(["grade", *arguments]) == 2
    assert message in capfd.readouterr().err


def test_a_reader_that_leaves_early_causes_no_traceback(file):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "posttrain", "grade", file, "--column", "response=said", "--json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert "Grading" in done.stderr
    assert "BrokenPipe" not in done.stderr


def test_options_are_read_and_json_is_text(tmp_path):
    rows = [
        {"response": "elm", "options": ["oak", "elm"], "answer": 1},
        {"response": '[{"value": 5}]', "answer": '[{"value":5}]'},
    ]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert posttrain.grade(path).correct == 2
    assert posttrain.grade(path, match="choice").no_gold == 1
    assert posttrain.grade(path, thinking=True).no_answer == 2
