import subprocess
import sys

import pytest

import posttrain
from posttrain.data import Conversations

ROWS = [
    {"question": "One?", "answer": "1"},
    {"question": "One?", "answer": "1"},
    {"question": "ONE? ", "answer": "one"},
    {"question": "", "answer": "2"},
    {"question": "Three?", "answer": "3" * 40},
]


def test_counts_lengths_duplicates_and_overlap(jsonl):
    result = posttrain.check(jsonl(ROWS), eval_data=jsonl([{"prompt": "three?"}], "test.jsonl"))
    assert (result.layout, result.rows, result.usable) == ("question/answer", 5, 4)
    assert [(each.row, each.reason) for each in result.rejected] == [(3, "empty prompt")]
    assert (result.duplicates, result.repeated_prompts, result.overlap, result.cut) == (1, 1, [4], None)
    assert (result.response_lengths.median, result.response_lengths.longest) == (2, 40)
    assert "user: One?\nassistant: ⟦1⟧" in str(result)


def test_with_a_model_it_counts_tokens_and_shows_the_cut(jsonl, tiny_model, monkeypatch):
    monkeypatch.delattr("posttrain.model.ModelSource.load")
    result = posttrain.check(jsonl(ROWS), model=tiny_model(chat=True), max_tokens=30, show=3)
    assert (result.unit, result.cut, result.shown_row) == ("tokens", [4], 4)
    assert str(result).endswith("user: Three?<turn>assistant:⟦ 333333⟧")


def test_a_file_for_grade_can_be_checked_but_not_trained_on(jsonl):
    path = jsonl([{"completion": "So 4.", "ground_truth": "4"}, {"completion": "5", "ground_truth": ""}])
    result = posttrain.check(path)
    assert (result.layout, result.rows, result.usable) == ("completion/ground_truth", 2, 1)
    with pytest.raises(posttrain.UserError, match="no prompt column"):
        Conversations(str(path))


def test_decimal_commas_are_warned_of_before_training(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("question;answer\nOne?;1\nHalf of five?;2,5\n")
    posttrain.check(tmp_path / "a.csv")
    assert "line 3: the answer '2,5' seems to have a decimal comma" in caplog.text


def test_without_a_model_it_needs_no_torch(jsonl):
    program = (
        f"import posttrain, sys; posttrain.check({str(jsonl(ROWS))!r}); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_every_public_data_set_is_read(shared_data):
    folders = ("math", "quality", "instructions", "vision")
    files = [
        path
        for name in folders
        for path in (shared_data / name).rglob("*")
        if path.suffix in (".jsonl", ".json", ".parquet")
    ]
    assert len(files) > 20
    for path in files:
        result = posttrain.check(path)
        assert result.usable >= 0.98 * result.rows, path
