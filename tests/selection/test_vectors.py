import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity
from transformers import AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.selection import ordering
from tests import tiny

SUMS = [{"instruction": f"{n} + {n}", "output": str(2 * n)} for n in range(10, 16)]
WORDS = [{"instruction": f"Shout {each}", "output": each.upper()} for each in ("hello", "world", "hollow")]
TARGET = [{"instruction": "Shout hello", "output": "HELLO!"}, {"instruction": "17 + 17", "output": "34"}]


@pytest.fixture
def job(tiny_model, jsonl, tmp_path):
    rows = [SUMS[0], *SUMS, {"instruction": "Nothing", "output": ""}, *WORDS]
    files = {"data": jsonl(rows), "target": jsonl(TARGET, "target.jsonl")}
    return {"model": tiny_model(), **files, "out": tmp_path / "scores"}


def scored(job, **changes):
    return tiny.lines_of(f"{posttrain.score(**job | changes).out}/scores.jsonl")


def plain_vector(folder, row, metric):
    model, encode = tiny.plain(folder), AutoTokenizer.from_pretrained(folder).encode
    prompt, response = encode(row["instruction"] + "\n"), encode(row["output"])
    if metric == "hidden":
        states = model.model(torch.tensor([prompt + response])).last_hidden_state[0].detach()
        return sum((1 + at) * state for at, state in enumerate(states))
    tiny.plain_loss(model, prompt, response).backward()
    gradients = [each.grad for name, each in model.named_parameters() if "self_attn" in name]
    return torch.cat([each.flatten() / each.norm() for each in gradients])


@pytest.mark.parametrize(
    ("metric", "quant", "tolerance"),
    [("hidden", "none", 1e-3), ("hidden", None, 0.01), ("gradient", "none", 0.12), ("gradient", None, 0.12)],
)
def test_similarity_is_the_cosine_with_the_nearest_target_row(job, metric, quant, tolerance):
    aims = torch.stack([plain_vector(job["model"], row, metric) for row in TARGET])
    lines = scored(job, metrics=metric, quant=quant)
    for row, line in zip(tiny.lines_of(job["data"]), lines, strict=True):
        if row["output"]:
            expected = cosine_similarity(plain_vector(job["model"], row, metric), aims).max()
            assert line["similarity"] == pytest.approx(float(expected), abs=tolerance)
    assert lines[7]["similarity"] is None
    assert np.ptp([line["similarity"] for line in lines if line["similarity"]]) > 2 * tolerance


def test_each_target_row_takes_a_turn_and_another_target_needs_no_rescoring(job, tmp_path):
    assert scored(job)[0]["nuclear_norm"] is None
    result = posttrain.select(job["out"], rows=4, out=tmp_path / "chosen.jsonl")
    assert result.by == "similarity"
    assert [row["output"].isdigit() for row in tiny.lines_of(result.out)] == [False, True, False, True]
    log = (job["out"] / "parts/hidden.jsonl").read_bytes()
    assert "by similarity to " + str(job["target"]) in str(
        posttrain.select(job["out"], rows=1, out=tmp_path / "one.jsonl")
    )
    assert scored(job, target=WORDS[1:2])[9]["similarity"] == pytest.approx(1, abs=1e-3)
    assert (job["out"] / "parts/hidden.jsonl").read_bytes() == log


def test_scoring_in_parts_keeps_the_target_and_gives_the_same_scores(job, tmp_path):
    scored(job, limit=4)
    assert scored(job, target=None, metrics="hidden") == scored(job, out=tmp_path / "whole")
    assert scored(job, target=None, metrics="ifd")[0].keys() >= {"ifd", "similarity"}


def test_faults_in_the_target_and_the_stored_vectors(job, jsonl, tmp_path):
    for rows, message in [
        ([{"instruction": "No reply", "output": ""}], "empty response"),
        (TARGET * 501, "over 1,000 rows"),
        ([{"instruction": "word " * 300, "output": "late"}], r"--target .*bad\.jsonl.* 1 cannot be scored"),
    ]:
        with pytest.raises(UserError, match=message):
            posttrain.score(**job | {"target": jsonl(rows, "bad.jsonl"), "max_tokens": 40})
    posttrain.score(**job)
    with pytest.raises(UserError, match="Score it with --metrics gradient"):
        posttrain.select(job["out"], by="diversity", rows=1, out=tmp_path / "chosen.jsonl")
    (job["out"] / "similarities.npy").write_bytes(b"")
    with pytest.raises(UserError, match="missing or damaged"):
        posttrain.select(job["out"], rows=1, out=tmp_path / "chosen.jsonl")


def test_copies_stop_counting_twice(job, jsonl, tmp_path):
    job |= {"target": None, "metrics": "gradient"}
    posttrain.score(**job | {"data": jsonl([SUMS[0]] * 9 + WORDS)})
    for by in ("diversity", "distinct"):
        chosen = posttrain.select(job["out"], by=by, rows=4, out=tmp_path / f"{by}.jsonl").selected
        assert sorted(chosen)[1:] == [9, 10, 11]
    assert posttrain.select(job["out"], rows=4, out=tmp_path / "default.jsonl").by == "distinct"
    posttrain.score(**job | {"data": jsonl([SUMS[0]] * 3, "same.jsonl"), "out": tmp_path / "same"})
    varied, same = (result := posttrain.compare(job["out"], tmp_path / "same")).sets
    assert same.set_rank == pytest.approx(1, abs=1e-3)
    assert varied.set_rank_at_equal_rows < 3 < varied.set_rank < 4
    assert "Effective rank of the set" in str(result)


def test_the_diverse_order_is_greedy_in_the_log_determinant(monkeypatch):
    monkeypatch.setattr(ordering, "_PICKS", 7)
    vectors = np.random.default_rng(0).standard_normal((30, 12)) * np.geomspace(1, 0.1, 12)
    chosen = []
    for place in ordering.most_diverse(vectors, np.arange(30), seed=0):
        parts = {row: vectors[[*chosen, row]] for row in {*range(30)} - {*chosen}}
        volumes = {row: np.linalg.slogdet(0.1 * np.eye(12) + each.T @ each)[1] for row, each in parts.items()}
        assert volumes[place] == pytest.approx(max(volumes.values()), abs=1e-4)
        chosen.append(place)
    assert sorted(chosen) == [*range(30)]


def test_a_pool_that_is_searched_in_parts_gives_every_row_once(monkeypatch):
    monkeypatch.setattr(ordering, "_CANDIDATES", 8)
    monkeypatch.setattr(ordering, "_PICKS", 3)
    vectors, rows = np.eye(5)[np.arange(40) % 5], np.arange(5, 40)
    assert sorted(ordering.most_diverse(vectors, rows, seed=1)) == [*range(35)]
    assert list(itertools.islice(ordering.in_turn(np.array([[9, 8], [7, 1], [2, 3]])), 9)) == [0, 2, 1]


def test_the_effective_rank_of_a_set_is_the_papers():
    assert ordering.effective_rank_of_set(np.diag([3.0, 1.0]), np.arange(2)) == pytest.approx(
        1.7548, abs=1e-4
    )
