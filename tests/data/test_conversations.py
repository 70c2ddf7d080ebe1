import base64
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from posttrain import UserError
from posttrain.data import Conversations, Reading, UnusableRow, load_problems
from posttrain.data.messages import find_image, images_in
from posttrain.data.rejected import report

PLAIN = [{"role": "user", "content": "Add\n1, 2"}, {"role": "assistant", "content": "3"}]
LAYOUTS = {
    "alpaca": {"instruction": "Add", "input": "1, 2", "output": "3"},
    "self-instruct": {"instruction": "Add", "instances": [{"input": "1, 2", "output": "3"}]},
    "sharegpt": {"conversations": [{"from": "human", "value": "Add\n1, 2"}, {"from": "gpt", "value": "3"}]},
    "messages": {"messages": PLAIN},
    "prompt/completion": {"prompt": PLAIN[:1], "completion": PLAIN[1:]},
    "question/answer": {"question": "Add\n1, 2", "answer": 3},
    "verl": {"prompt": PLAIN[:1], "reward_model": {"ground_truth": "3"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_and_means_the_same(jsonl, layout):
    data = Conversations(str(jsonl([LAYOUTS[layout]])))
    assert (data.layout.name, [each.messages for each in data]) == (layout, [PLAIN])


def test_columns_can_be_named_and_a_missing_one_is_explained(jsonl):
    path = str(jsonl([{"q": "Add\n1, 2", "a": "3"}]))
    assert next(iter(Conversations(path, "train", Reading(["prompt=q", "response=a"])))).messages == PLAIN
    with pytest.raises(UserError, match=r"no response column.*'q', 'a'"):
        Conversations(path, "train", Reading(["prompt=q"]))


def test_system_history_and_tool_calls(jsonl):
    [row] = Conversations(str(jsonl([LAYOUTS["alpaca"] | {"system": "Be brief", "history": [["Hi", "Yo"]]}])))
    assert [each["content"] for each in row.messages] == ["Be brief", "Hi", "Yo", "Add\n1, 2", "3"]
    call = {"name": "add", "arguments": '{"a": 1}'}
    openai = [PLAIN[0], {"role": "assistant", "content": None, "tool_calls": [{"function": call}]}]
    sharegpt = [{"from": "human", "value": "Add\n1, 2"}, {"from": "function_call", "value": json.dumps(call)}]
    one, other = Conversations(str(jsonl([{"messages": openai}, {"messages": sharegpt}])))
    assert one.messages == other.messages
    assert one.messages[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}


def test_unusable_rows_have_their_number_and_reason(jsonl):
    rows = [{"messages": each} for each in (PLAIN, PLAIN[:1], PLAIN[1:], [1, 2])]
    assert [(each.row, each.reason[:27]) for each in list(Conversations(str(jsonl(rows))))[1:]] == [
        (1, "the messages have no assist"),
        (2, "the messages have no user t"),
        (3, "a list or object where text"),
    ]


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("contents", "colour"),
    [
        (encoded(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (encoded(Image.new("I;16", (4, 4), 90 * 257)), (90, 90, 90)),
        (encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), (255, 255, 255)),
        (encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF"), (255, 0, 0)),
    ],
    ids=["grey", "16-bit", "transparent", "cmyk"],
)
def test_every_kind_of_image_becomes_rgb(contents, colour, tmp_path):
    assert find_image(contents, tmp_path).open().getpixel((0, 0)) == colour


def test_a_photo_is_turned_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    assert find_image(encoded(Image.new("RGB", (8, 4)), "JPEG", exif=exif), tmp_path).size == (
        4,
        8,
    )


def test_an_image_is_the_same_by_path_or_inline(jsonl, tmp_path):
    (tmp_path / "a.png").write_bytes(contents := encoded(Image.new("L", (4, 4))))
    url = "data:image/png;base64," + base64.b64encode(contents).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    [inline] = Conversations(str(jsonl([{"messages": [{"role": "user", "content": parts}, PLAIN[1]]}])))
    [by_path] = Conversations(str(jsonl([{"image": "a.png", "question": "<image>\nWhat?", "answer": "3"}])))
    assert inline.digest == by_path.digest
    assert len(images_in(inline.messages)) == 1


def test_a_missing_corrupt_or_oversized_image_names_its_row(jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr("posttrain.data.messages.MAX_IMAGE_PIXELS", 99)
    (tmp_path / "large.png").write_bytes(encoded(Image.new("L", (10, 10))))
    (tmp_path / "torn.png").write_bytes(encoded(Image.effect_noise((9, 9), 50))[:60])
    causes = {
        "none.png": "cannot be read",
        "torn.png": "damaged",
        "large.png": "over the limit",
        "https://x/a": "not fetched",
    }
    rows = Conversations(str(jsonl({"image": name, "question": "q", "answer": "a"} for name in causes)))
    for number, (row, cause) in enumerate(zip(rows, causes.values(), strict=True), 1):
        assert row.where.endswith(f"line {number}")
        assert cause in row.reason
    with pytest.raises(UnusableRow, match="neither a path nor bytes"):
        find_image(7, tmp_path)


def test_a_stray_row_of_another_layout_is_the_one_left_out(jsonl):
    *chats, stray = Conversations(str(jsonl([LAYOUTS["messages"]] * 3 + [LAYOUTS["alpaca"]])))
    assert [each.messages for each in chats] == [PLAIN] * 3
    assert stray.reason == "empty prompt: the row has no 'messages'"


@pytest.mark.parametrize("spelling", ["Human:", "human.", "ｕｓｅｒ"])
def test_a_role_is_known_however_it_is_typed(jsonl, spelling):
    [row] = Conversations(str(jsonl([{"messages": [PLAIN[0] | {"role": spelling}, PLAIN[1]]}])))
    assert row.messages == PLAIN


def test_an_unknown_role_is_kept_and_named_once(jsonl, caplog):
    chat = {"messages": [PLAIN[0], {"role": "asistant", "content": "2"}, *PLAIN]}
    assert [len(row.messages) for row in Conversations(str(jsonl([chat] * 3)))] == [4] * 3
    [warning] = caplog.messages
    assert "line 1: the role 'asistant'" in warning


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [{"role": "user", "content": None}, PLAIN[1], *PLAIN]}, "an empty user turn"),
        ({"question": "q", "answer": "a", "tools": ["add"]}, "the tools are not a list of JSON schemas"),
        ({"question": "q", "answer": "a", "image": "\ud800"}, "is not valid text"),
        ({"question": "q", "answer": "a", "image": "data:image/png;base64,é"}, "not base64"),
        ({"messages": "[{'role': 'user', 'content': {1, 2}}]", "answer": "a"}, "not valid JSON"),
    ],
)
def test_a_damaged_row_is_left_out_with_its_cause(jsonl, row, reason):
    [rejected] = Conversations(str(jsonl([row])))
    assert reason in rejected.reason


def test_cells_printed_by_python_read_as_their_json_would(jsonl):
    row = {"messages": "[{'role': 'user', 'content': 'q', 1: 2}]", "history": "[('Hi', 'Yo')]", "answer": "a"}
    [read] = Conversations(str(jsonl([row])))
    assert [each["content"] for each in read.messages] == ["Hi", "Yo", "q", "a"]


@pytest.mark.parametrize(
    ("answers", "letters", "warning"),
    [
        ([1, 2, 3, 0], "BCDA", ""),
        ([2, 3, 4, 1], "BCDA", ""),
        ([1, 2], "AB", "could be their numbers from 0"),
    ],
)
@pytest.mark.parametrize("stored", [int, str])
def test_numbers_among_numeric_choices_are_read_one_way(jsonl, caplog, answers, letters, warning, stored):
    rows = [{"question": "Which?", "choices": ["1", "2", "3", "4"], "answer": stored(n)} for n in answers]
    assert "".join(row.response for row in Conversations(str(jsonl(rows)))) == letters
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_choices_may_be_counted_from_one(jsonl, caplog):
    rows = [{"question": "Pet?", "choices": ["cat", "dog"], "answer": n} for n in (1, 2)]
    assert [row.response for row in Conversations(str(jsonl(rows)))] == ["A", "B"]
    assert "counted from 1" in caplog.text


def test_missing_images_are_one_reason_with_its_own_remedy(jsonl):
    rows = Conversations(str(jsonl({"image": f"{n}.png", "question": "q", "answer": "a"} for n in range(7))))
    with pytest.raises(UserError, match=r"0\.png \(.* line 1 and 6 more\)\. .* --image-folder"):
        report("rows", 0, list(rows))


WRITTEN = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip) | st.sampled_from(
    ["3.0", "6.02e+23", "Nan", "#N/A", "    if a:\r\n", "a\xa0b ", "e\u0301", '[{"from": "A", "value": 1}]']
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(prompt=WRITTEN, reply=WRITTEN)
def test_text_is_read_as_it_was_written(jsonl, prompt, reply):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    for row in ({"prompt": prompt, "completion": reply}, {"messages": turns}):
        [read] = Conversations(str(jsonl([row])))
        assert read.messages == turns


def test_a_failed_cell_of_a_spreadsheet_is_no_reply(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nq,#DIV/0!\nq,Nan\n")
    failed, word = Conversations(str(tmp_path / "a.csv"))
    assert (failed.reason, word.response) == ("the response is the placeholder #DIV/0!", "Nan")


@pytest.mark.parametrize(("value", "text"), [(True, "true"), ({"kg": 1}, '{"kg": 1}'), ([1, 2], "[1, 2]")])
def test_a_reply_that_is_not_text_is_trained_as_json(jsonl, value, text):
    [row] = Conversations(str(jsonl([{"prompt": "q", "completion": value}])))
    assert row.response == text


def test_parquet_adds_no_nulls_to_calls_or_tools(jsonl, tmp_path):
    def chat(name):
        call = {"type": "function", "function": {"name": "f", "arguments": {name: "x"}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [PLAIN[0], reply], "tools": [{"name": "f", "parameters": {name: "string"}}]}

    rows = [chat("port"), chat("item")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", jsonl(rows)):
        assert [{"messages": row.messages, "tools": row.tools} for row in Conversations(str(source))] == rows


@pytest.mark.parametrize("row", [{"messages": PLAIN}, {"prompt": "q", "completion": "3"}])
def test_a_reply_that_is_labelled_bad_is_neither_trained_nor_gold(jsonl, row):
    source = str(jsonl([row | {"label": True}, row | {"label": False}]))
    good, bad = Conversations(source)
    assert (good.response, bad.reason) == ("3", "its reply is labelled as a bad one")
    assert [each.answer for each in load_problems(source, split="train").problems] == ["3"]


def test_a_label_with_no_reply_beside_it_is_the_answer(jsonl):
    rows = [{"question": "q", "answer": None, "label": label} for label in (True, False)]
    assert [each.answer for each in load_problems(str(jsonl(rows)), split="train").problems] == [
        "True",
        "False",
    ]


def test_text_parts_may_be_under_value(jsonl):
    parts = [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in PLAIN]
    [row] = Conversations(str(jsonl([{"messages": parts}])))
    assert row.messages == PLAIN


def test_chosen_may_repeat_the_prompt_and_keeps_its_own_repeated_turns(jsonl):
    [row] = Conversations(str(jsonl([{"prompt": PLAIN[:1], "chosen": PLAIN * 2, "rejected": PLAIN}])))
    assert (row.messages, row.unused_columns) == (PLAIN * 2, ("rejected",))
