import csv
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posttrain.core.errors import UserError
from posttrain.data import Problem, Rejected, load_problems

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 3?"}]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_and_load(*rows, name="a.jsonl", **options):
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(list(rows)), name)
        elif name.endswith(".csv"):
            with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
                csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
        else:
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load_problems(name, split="train", **options)

    return write_and_load


def pairs(problem_set):
    return [(problem.prompt, problem.answer) for problem in problem_set.problems]


def test_a_problem_keeps_its_row_and_place(load):
    row = {"question": "2 + 3?", "answer": 5, "level": [1]}
    loaded = load(row)
    assert loaded.problems == (Problem("2 + 3?", "5", row, "a.jsonl line 1"),)
    assert (loaded.layout, loaded.defaults, loaded.rejected) == ("question/answer", {}, ())


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"problem": "2 + 3?", "solution": "Count on.", "answer": "5"}, "2 + 3?"),
        ({"Input": " 2\xa0+ 3? ", "Target": "5"}, " 2\xa0+ 3? "),
        ({"prompt": "2 + 3?\n", "Final Answer": "5"}, "2 + 3?\n"),
        ({"prompt": CHAT, "reward_model": {"ground_truth": ["5"], "style": "rule"}}, CHAT),
        ({"messages": CHAT, "ground_truth": 5}, CHAT),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "2 + 3?"}]}], "gold": 5},
            CHAT[1:],
        ),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_layouts_need_no_flags(load, row, prompt, name, caplog):
    assert pairs(load(row, name=name)) == [(prompt, "5")]
    assert not caplog.text


@pytest.mark.parametrize("spelling", [str, json.dumps])
def test_messages_flattened_into_a_cell(load, spelling):
    assert pairs(load({"prompt": spelling(CHAT), "answer": spelling(["5"])}, name="a.csv")) == [(CHAT, "5")]


def test_a_reply_never_leaks_into_the_prompt(load):
    row = {"messages": [*CHAT, {"role": "assistant", "content": "5"}]}
    assert pairs(load(row, row, columns=["answer=messages.-1.content"])) == [(CHAT, "5")] * 2
    assert load(row | {"answer": 5}).problems[0].has_later_turns


@pytest.mark.parametrize(
    ("written", "read"),
    [
        *((form, "18") for form in (18, 18.0, "18", " 18.00 ", "1.8E+01", [18], '["18"]')),
        (0, "0"),
        ("−1\xa0200", "-1200"),
        ("１８", "18"),
        ("1 200", "1 200"),
        (100.0, "100"),
        (1e-7, "0.0000001"),
        (1e22, "1" + "0" * 22),
        *((text, text) for text in ("007", "3.10", "[1, 2]", "1,080", r"\frac12", "So\n#### 18", "None")),
    ],
)
def test_answers(load, written, read):
    assert pairs(load({"question": "q", "answer": written})) == [("q", read)]


def test_the_digest_follows_content_not_spelling(load):
    digest = load({"question": "Zoë\nhas?", "answer": 18}).digest
    assert load({"Answer": 18.0, "Problem": "Zoë\r\nhas?", "id": 1}, name="a.csv").digest == digest
    assert load({"prompt": "Zoë\nhas?", "target": 18.0}, name="a.parquet").digest == digest
    assert load({"question": "Zoë\nhas?", "answer": 19}).digest != digest
    assert load({"question": "Zoë\nhas?", "answer": 18}, prompt_format="Q: {question}").digest != digest


def test_rejected_rows_share_one_warning(load, caplog):
    rows = [{"question": "q"}, {"question": "q", "answer": 1}, {"question": " \n", "answer": 1}]
    loaded = load(*rows, {"question": "q", "answer": float("nan")})
    assert loaded.rejected == (
        Rejected(0, "a.jsonl line 1", "empty answer"),
        Rejected(2, "a.jsonl line 3", "empty prompt"),
        Rejected(3, "a.jsonl line 4", "empty answer"),
    )
    assert caplog.messages == [
        "Left out 3 of 4 rows: empty answer (a.jsonl line 1 and 1 more); empty prompt (a.jsonl line 3)."
    ]


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("q", [1, 2], "several values"),
        ("q", "#DIV/0!", "placeholder"),
        ("q", "\frac{1}{2}", "backslash"),
        ("cut \ud83d", 1, "not valid Unicode"),
        (CHAT[:1], 1, "no user turn"),
        ([{"role": "user", "content": [{"type": "audio"}]}], 1, "other than text"),
        (["a", "b"], 1, "role and content"),
    ],
)
def test_a_file_with_no_usable_row_says_why(load, question, answer, reason):
    with pytest.raises(UserError, match=f"no usable rows: .*{reason}.*line 1"):
        load({"question": question, "answer": answer})


def test_answers_may_be_left_to_a_reward_function(load):
    assert pairs(load({"prompt": "q"}, need_answers=False)) == [("q", None)]
    rows = [{"prompt": "q", "answer": answer} for answer in (1, "", [1, 2])]
    assert pairs(load(*rows, need_answers=False)) == [("q", "1"), ("q", None), ("q", None)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([], "no prompt column. Its columns are: 'task', 'meta.gold'. Name one with --column prompt=NAME"),
        (["prompt=task"], "no answer column.*--column answer=NAME"),
        (["prompt=tsak"], "no column 'tsak'. Did you mean 'task'"),
    ],
)
def test_wrong_columns_list_the_right_ones(load, columns, message):
    row = {"task": "q", "meta": {"gold": 1}}
    with pytest.raises(UserError, match=message):
        load(row, columns=columns)
    assert pairs(load(row, columns=["prompt=task", "answer=meta.gold"])) == [("q", "1")]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"question": "q", "answer": 1, "target": 2}, "both 'answer' and 'target' could be the answer"),
        ({"Body": "Sam has 2.", "Question": "How many?", "Answer": 2}, "without 'body'"),
        ({"question": "q", "answer": "2,5"}, "line 1: the answer '2,5' seems to have a decimal comma"),
    ],
)
def test_doubts_are_voiced(load, row, warning, caplog):
    load(row)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"Question: {question}\nanswer:", "Question: {level} \\n\nanswer:"),
        (r"{Problem} ({level}, {meta.topic})", r"{level} \n (3, sums)"),
        (r"{level}\n{level}\nuse \boxed{}", "3\n3\nuse \\boxed{}"),
        (
            r"{level} \boxed{answer} \frac{a}{b} x^{n} \{x\} a \neq b",
            r"3 \boxed{answer} \frac{a}{b} x^{n} \{x\} a \neq b",
        ),
        (r'{level} \boxed{{}} {{level}} {"a": 1} {0} {', r'3 \boxed{} {level} {"a": 1} {0} {'),
    ],
)
def test_prompt_format(load, template, prompt):
    row = {"problem": r"{level} \n", "answer": 5, "level": 3, "meta": {"topic": "sums"}}
    assert pairs(load(row, prompt_format=template)) == [(prompt, "5")]


def test_prompt_format_rewrites_the_last_user_turn(load):
    loaded = load({"prompt": CHAT, "answer": 5}, prompt_format="Solve {question}")
    assert loaded.problems[0].prompt == [CHAT[0], {"role": "user", "content": "Solve 2 + 3?"}]
    assert loaded.problems[0].columns["prompt"] == CHAT


def test_prompt_format_does_not_hide_an_empty_question(load):
    rows = [{"task": task, "answer": 1} for task in ("q", "")]
    loaded = load(*rows, columns=["prompt=task"], prompt_format="Q: {question}")
    assert (pairs(loaded), loaded.rejected[0].reason) == ([("Q: q", "1")], "empty prompt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_format": "{qestion}"}, "no column 'qestion'. Did you mean 'question'"),
        ({"prompt_format": "{question.__class__}"}, "no column 'question.__class__'"),
        ({"prompt_format": "{{question}}"}, "names no column"),
        ({"prompt_format": "{question}", "columns": ["prompt=task"]}, "does not use it"),
    ],
)
def test_bad_prompt_formats(load, options, message):
    with pytest.raises(UserError, match=message):
        load({"question": "q", "task": "t", "answer": 1}, **options)


def test_builtin():
    test = load_problems("builtin:arithmetic", split="test")
    assert len(test.problems) == 300
    assert test.problems[0].prompt == f"Question: {test.problems[0].columns['question']}\nAnswer:"
    assert test.defaults == {"stop": ("\n",), "max_new_tokens": 16, "lr": 1e-5}
    assert load_problems("builtin:arithmetic:test", split="train").digest == test.digest
    assert len(load_problems("builtin:arithmetic:train", split="test").problems) == 4000
    bare = load_problems("builtin:arithmetic", split="test", prompt_format="{question}").problems[0]
    assert bare.prompt == bare.columns["question"]


@pytest.mark.parametrize(
    ("name", "count", "layout", "first_answer_ends"),
    [
        ("gsm8k_test.jsonl", 1319, "question/answer", "\n#### 18"),
        ("svamp_train.jsonl", 699, "question/answer", "5"),
        ("math500.jsonl", 500, "problem/answer", r"\right)"),
        ("verl_format_512.parquet", 512, "verl", r"\sqrt{193}"),
    ],
)
def test_public_data_sets(shared_data, name, count, layout, first_answer_ends, caplog):
    loaded = load_problems(str(shared_data / "math" / name), split="train")
    assert (len(loaded.problems), loaded.layout, caplog.text) == (count, layout, "")
    assert loaded.problems[0].answer.endswith(first_answer_ends)


def test_public_data_survives_a_spreadsheet(shared_data, load):
    original = load_problems(str(shared_data / "math" / "math500.jsonl"), split="test")
    assert load(*(problem.columns for problem in original.problems), name="a.csv").digest == original.digest


def test_importing_loads_no_heavy_library():
    script = "import sys, posttrain.data; print({'torch', 'pyarrow', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_completion_as_messages_may_hold_a_number_and_junk_leaves_its_row_out(jsonl):
    rows = [{"prompt": "q", "completion": [{"content": content}]} for content in (2.5, ["junk"])]
    data = load_problems(str(jsonl(rows)), split="train")
    assert [problem.answer for problem in data.problems] == ["2.5"]
    assert [(each.row, "other than text" in each.reason) for each in data.rejected] == [(1, True)]
