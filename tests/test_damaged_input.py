"""Whatever a file holds, a reader gives a result or a UserError. Hypothesis is seeded, in conftest.py."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import posttrain
from posttrain.commands.sweep import Sweep
from posttrain.data import load_problems, load_responses
from posttrain.scaling.measurements import Query, read_measurements
from posttrain.train.settings import RLSettings

SCORES = {1: 0.125, 2: 0.375, 3: 0.625}
VERL = "".join(f"\x1b[0m step:{step} - lr:1e-06 - critic/score/mean:{at}\n" for step, at in SCORES.items())
HISTORY = [{"step": step, "reward": score} for step, score in SCORES.items()]
LOGS = {
    "job.log": VERL,
    "trainer_state.json": json.dumps({"epoch": 1, "log_history": HISTORY}, indent=1),
    "metrics.jsonl": "".join(json.dumps(line) + "\n" for line in HISTORY),
}


def read_log(path):
    return read_measurements(Query([str(path)], "rl-sigmoid")).points


READERS = {
    **{name: (text, read_log) for name, text in LOGS.items()},
    "wandb.csv": ('"Step","a - reward","a - reward__MIN"\n"1","0.5","0"\n"2","","0"\n', read_log),
    "wide.csv": ("size (B);100;200\n0,5;0,25;0,5\n", read_log),
    "rows.csv": ('question,answer\n"One, é?",1\nTwo?,2\n', posttrain.check),
    "rows.json": ('{"rows": [{"question": "One?", "answer": [1]}]}', posttrain.check),
    "graded.jsonl": ('{"response": "So 1.", "answer": 1}\n', lambda path: load_responses(str(path))),
    "job.toml": (
        'model = "m"\ndata = "d"\nout = "o"\nstop = ["\\n"]\n',
        lambda path: RLSettings(config=path),
    ),
    "sweep.toml": ('command = "sft"\n[grid]\nmodel = ["m"]\n[[case]]\ndata = "d"\n', Sweep.read),
}
SPLINTERS = st.sampled_from(
    [*(bytes([each]) for each in b'",;\n\r\0\xff{}[]:=-.\\'), b"", b"\\ud800", b"1e999", b"null", b"9" * 5000]
)

KEYS = st.sampled_from(
    [
        "role",
        "content",
        "from",
        "value",
        "type",
        "text",
        "image",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "question",
        "answer",
        "choices",
    ]
)
ODD_CELLS = [
    "",
    "user",
    "assistant",
    "function_call",
    "image",
    "<image>",
    "\ud800",
    "data:,é",
    "[1,",
    "[{1}]",
]
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1e308, 10**400, *ODD_CELLS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
COLUMNS = st.sampled_from(
    ["question", "answer", "messages", "history", "system", "tools", "choices", "image"]
)
ANSWER_PIECES = st.sampled_from(
    [
        *"{}$/.,-%=?()\\\n\0²٣½İ\ud800",
        "\\boxed{",
        "\\frac{",
        "####",
        "answer is ",
        "**",
        "1",
        "0",
        "e999",
        " or ",
    ]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@pytest.mark.parametrize("name", READERS)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), SPLINTERS), min_size=1, max_size=3))
def test_damaged_bytes(folder, name, edits):
    text, read = READERS[name]
    contents = text.encode()
    for place, lost, splinter in edits:
        at = round(place * len(contents))
        contents = contents[:at] + splinter + contents[at + lost :]
    (folder / name).write_bytes(contents)
    with suppress(posttrain.UserError):
        read(folder / name)


@pytest.mark.parametrize("name", LOGS)
def test_a_log_cut_anywhere_gives_no_wrong_value_and_loses_no_whole_line(tmp_path, name):
    for length in range(len(LOGS[name]) + 1):
        (tmp_path / name).write_text(text := LOGS[name][:length])
        found = {}
        with suppress(posttrain.UserError):
            points = read_log(tmp_path / name)
            found = dict(zip(points["flops"], points["score"], strict=True))
        assert found.items() <= SCORES.items(), text
        assert name.endswith(".json") or len(found) >= text.count("\n"), text
    assert found == SCORES


@given(changes=st.dictionaries(COLUMNS, VALUES, min_size=1, max_size=3))
def test_every_row_is_used_or_accounted_for(folder, changes):
    good = {"question": "One?", "answer": "1"}
    (path := folder / "odd.jsonl").write_text(f"{json.dumps(good | changes)}\n{json.dumps(good)}\n")
    with suppress(posttrain.UserError):
        result = posttrain.check(path)
        assert result.usable + len(result.rejected) == 2
        problems = load_problems(str(path), split="train")
        assert len(problems.problems) + len(problems.rejected) == 2


@given(pieces=st.lists(ANSWER_PIECES, max_size=12), gold=st.sampled_from(["B", "yes"]))
def test_noise_is_graded_and_is_wrong(pieces, gold):
    assert not posttrain.grade("".join(pieces), gold).correct


def test_a_path_that_starts_with_a_tilde_need_not_name_a_user(tiny_model, jsonl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = jsonl([{"question": "One?", "answer": "1"}], "~rows.jsonl").name
    posttrain.sft(model=tiny_model(), data=data, steps=1, out="~run")
    posttrain.eval(model="~run", data=data, max_new_tokens=1, responses="~responses.jsonl")
    posttrain.score(model="~run", data=data, out="~scores")
    posttrain.select("~scores", rows=1, out="~chosen.jsonl")
    posttrain.export("~run", format="hf", out="~export")
    posttrain.report("~run", out="~report.html")
    assert len(list(tmp_path.glob("~*"))) == 7
