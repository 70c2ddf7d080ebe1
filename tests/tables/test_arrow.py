import json
import pickle
import tracemalloc
from itertools import islice

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from posttrain.core.errors import UserError
from posttrain.tables import own_suffix, read_rows, write_rows

ROWS = [{"text": f"  row {n}\r\n", "meta": {"n": n, "note": None}} for n in range(12)]


def values(source, split=None):
    return [row.values for row in read_rows(source, split=split)]


def test_a_saved_data_set_is_read_without_its_caches(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "changed"})
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    assert values(tmp_path / "saved", "train") == ROWS
    assert values(tmp_path / "saved" / "data-00000-of-00003.arrow") == ROWS[:4]


def test_the_splits_of_a_saved_data_set_are_never_mixed(tmp_path):
    train, held_out = datasets.Dataset.from_list(ROWS[:8]), datasets.Dataset.from_list(ROWS[8:])
    datasets.DatasetDict(train=train, validation=held_out).save_to_disk(tmp_path / "both")
    assert (values(tmp_path / "both", "train"), values(tmp_path / "both", "test")) == (ROWS[:8], ROWS[8:])
    datasets.DatasetDict(train=train).save_to_disk(tmp_path / "one")
    with pytest.raises(UserError, match=r"has no test split. Name one of .*train"):
        values(tmp_path / "one", "test")
    (tmp_path / "one" / "train" / "state.json").write_text("{")
    with pytest.raises(UserError, match=r"state\.json is not as"):
        values(tmp_path / "one", "train")


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_mixed_types_are_read_as_datasets_gives_them_and_written_back(tmp_path, suffix):
    rows = [
        {"calls": [{"arguments": {"x": 1}}], "gold": 1},
        {"calls": [{"arguments": {"y": "s"}}], "gold": "a"},
    ]
    features = datasets.Features(calls=[{"arguments": datasets.Json()}], gold=datasets.Json())
    datasets.Dataset.from_list(rows, features=features).save_to_disk(tmp_path / "saved")
    assert list(datasets.load_from_disk(tmp_path / "saved")) == rows
    read = list(read_rows(tmp_path / "saved"))
    assert [row.values for row in read] == rows
    assert own_suffix(read[0]) == ".parquet"
    write_rows(read, tmp_path / f"out{suffix}")
    assert values(tmp_path / f"out{suffix}") == rows


def test_arrows_file_format(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_file(str(tmp_path / "a.arrow"), table.schema) as file:
        file.write_table(table, max_chunksize=5)
    rows = pickle.loads(pickle.dumps(list(read_rows(tmp_path / "a.arrow"))))
    assert [(row.values, row.storage) for row in rows] == [(row, "arrow") for row in ROWS]


def test_a_small_file_that_expands_is_read_a_few_rows_at_a_time(tmp_path):
    repeated = pa.DictionaryArray.from_arrays([0] * 300, ["a" * 4_000_000])
    pq.write_table(pa.table({"text": repeated}), tmp_path / "a.parquet", store_schema=False)
    tracemalloc.start()
    lengths = [len(row.values["text"]) for row in islice(read_rows(tmp_path / "a.parquet"), 3)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths == [4_000_000] * 3
    assert peak < 100_000_000


def test_a_hub_data_set_is_streamed(tmp_path, monkeypatch):
    """The second shard is broken, so the first rows come only if it is not read beforehand."""
    (tmp_path / "train-0.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "train-1.jsonl").write_text("{broken")
    load = datasets.load_dataset

    def load_local(name, config, **options):
        return load(str(tmp_path), cache_dir=str(tmp_path / ".cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    rows = read_rows("hf:acme/sums", split="train")
    assert [(row.values, row.storage) for row in islice(rows, 12)] == [(row, "arrow") for row in ROWS]
    with pytest.raises(UserError, match="could not be streamed from the Hub after 12 rows"):
        next(rows)
