import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from posttrain.core.errors import UserError
from posttrain.tables import read_rows


@pytest.fixture(autouse=True)
def hub_calls(tmp_path, monkeypatch):
    """Work in an empty folder, with a stand-in for `datasets` that records what it is asked for."""
    calls = []

    def load_dataset(name, config, *, streaming):
        assert streaming
        calls.append((name, config))
        if name != "acme/sums":
            raise FileNotFoundError(f"Dataset {name!r} doesn't exist")
        return {part: [{"name": part}] for part in ("train", "validation", "hard")}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    return calls


def make(*names):
    for name in names:
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"name": name}))


def names(source, split=None):
    return [row.values["name"] for row in read_rows(source, split=split)]


def test_shards_are_read_in_order_without_the_clutter(caplog):
    make("part-1.jsonl", "part-0.jsonl", "README.md", "dataset_info.json", ".cache/part-0.jsonl")
    assert names("data", "test") == ["part-0.jsonl", "part-1.jsonl"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.jsonl", "test.jsonl"),
        ("contest_train-0.jsonl", "contest_val-0.jsonl"),
        ("train/a.jsonl", "Test/a.jsonl"),
        ("sumsTrain.jsonl", "sumsTest.jsonl"),
    ],
)
def test_splits_are_never_mixed(train, test):
    make(train, test)
    assert (names("data", "train"), names("data", "test")) == ([train], [test])
    with pytest.raises(UserError, match="holds several splits"):
        names("data")


def test_one_split_never_stands_in_for_the_other():
    make("test.jsonl")
    with pytest.raises(UserError, match=r"has no train files \(found test.jsonl\)"):
        names("data", "train")


def test_files_left_out_or_joined_are_named(caplog):
    make("a_train.jsonl", "b_train.jsonl", "extra.jsonl")
    assert names("data", "train") == ["a_train.jsonl", "b_train.jsonl"]
    assert "leaving out extra.jsonl" in caplog.text
    assert "a_train.jsonl, b_train.jsonl as one table" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"), [(["a.json", "a.jsonl"], "several formats"), (["a.md"], "holds no JSONL")]
)
def test_unclear_folders(files, message):
    make(*files)
    with pytest.raises(UserError, match=message):
        names("data")


@pytest.mark.parametrize("typed", ["data/trian.jsonl", "dta/train.jsonl", "data/train", "Data/train.jsnl"])
def test_a_mistyped_path_gets_the_nearest_name(typed, hub_calls):
    make("train.jsonl", "test.jsonl")
    with pytest.raises(UserError, match=r"no such file.*Did you mean data/train\.jsonl\?"):
        names(typed)
    assert not hub_calls


@pytest.mark.parametrize("typed", ["sums", "other/a.csv", "./other/sums", "data/zzz", "a/b/c", "~nobody9/a"])
def test_other_missing_paths_stay_off_the_hub(typed, hub_calls):
    make("train.jsonl")
    with pytest.raises(UserError, match="no such file"):
        names(typed)
    assert not hub_calls


@pytest.mark.parametrize(
    ("source", "split", "config", "part"),
    [
        ("acme/sums", "train", None, "train"),
        ("acme/sums", "test", None, "validation"),
        ("acme/sums:main", "train", "main", "train"),
        ("acme/sums:train", "test", None, "train"),
        ("acme/sums::hard", "train", None, "hard"),
        ("hf:acme/sums:main:hard", "train", "main", "hard"),
    ],
)
def test_hub_ids(hub_calls, source, split, config, part):
    assert names(source, split) == [part]
    assert hub_calls == [("acme/sums", config)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("acme/sums:test", "has no test split. Name one of acme/sums::train, "),
        ("acme/other", "could not be loaded from the Hub: Dataset 'acme/other' doesn't exist"),
        ("hf:sums", "OWNER/NAME"),
    ],
)
def test_hub_errors(source, message):
    with pytest.raises(UserError, match=message):
        names(source, "train")


def test_without_the_datasets_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        names("acme/sums")
