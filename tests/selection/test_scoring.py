import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.selection.spectra import Spectra
from posttrain.selection.store import residuals
from tests import tiny

ROWS = [{"instruction": f"Count to {n}", "output": " ".join(map(str, range(n + 1)))} for n in range(1, 7)]


@pytest.fixture
def job(tiny_model, jsonl, tmp_path):
    return {"model": tiny_model(), "data": jsonl(ROWS), "out": tmp_path / "scores"}


def scored(job, **changes):
    return tiny.lines_of(f"{posttrain.score(**job | changes).out}/scores.jsonl")


def test_ifd_is_the_ratio_of_perplexities(job, tiny_model):
    other = tiny_model("gpt2")
    model, encode = tiny.plain(other), AutoTokenizer.from_pretrained(other).encode
    for row, line in zip(ROWS, scored(job, metrics="ifd", ifd_model=other), strict=True):
        response = encode(row["output"])
        after, alone = (
            tiny.plain_loss(model, encode(row["instruction"] + "\n"), response),
            tiny.plain_loss(model, [], response),
        )
        assert line["ifd"] == pytest.approx(math.exp(after.item() - alone.item()), rel=1e-4)
        assert line["nuclear_norm"] is None


@pytest.mark.parametrize(("chat", "labels"), [(False, 1), (True, 2)])
def test_reward_is_the_classifiers_score(job, tiny_model, tmp_path, chat, labels):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model(chat=chat), num_labels=labels)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(chat=chat))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "reward")
    for row, line in zip(ROWS, scored(job, metrics="reward", reward_model=tmp_path / "reward"), strict=True):
        text = (
            "user: {instruction}<turn>assistant: {output}<turn>assistant:"
            if chat
            else "{instruction}{output}"
        )
        logits = model(torch.tensor([tokenizer.encode(text.format(**row))])).logits[0].tolist()
        assert line["reward"] == pytest.approx(logits[1] - logits[0] if chat else logits[0], abs=1e-5)


def test_a_model_without_a_scoring_head_is_no_reward_model(job):
    with pytest.raises(UserError, match="needs --reward-model"):
        scored(job, metrics="reward")
    with pytest.raises(UserError, match="no trained scoring head"):
        scored(job, metrics="reward", reward_model=job["model"])


def test_a_stopped_run_resumes_to_the_same_files(job, tmp_path, monkeypatch):
    whole, calls, score = scored(job, out=tmp_path / "whole"), [], Spectra.__call__

    def counted(self, transcript):
        calls.append(transcript)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return score(self, transcript)

    monkeypatch.setattr(Spectra, "__call__", counted)
    with pytest.raises(KeyboardInterrupt, match="same command to resume"):
        scored(job)
    with pytest.raises(UserError, match="not finished"):
        posttrain.select(job["out"], rows=1, out=tmp_path / "best.jsonl")
    with (job["out"] / "parts/spectrum.jsonl").open("a") as part:
        part.write('{"row": 3, "dig')
    assert (scored(job), len(calls)) == (whole, 7)
    assert (job["out"] / "layers.parquet").read_bytes() == (tmp_path / "whole/layers.parquet").read_bytes()


def test_rows_and_metrics_are_added_and_none_is_lost(job, tmp_path):
    first = scored(job, limit=2, window=4)
    moved = shutil.move(job["data"], tmp_path / "moved.jsonl")
    later = scored(job, metrics="ifd", limit=4, data=moved)
    assert [line["nuclear_norm"] for line in later] == [*(line["nuclear_norm"] for line in first), None, None]
    assert all(line["ifd"] for line in later)
    assert len(scored(job, limit=1, data=moved)) == 4
    assert all(line["nuclear_norm"] for line in scored(job, data=moved))


def test_another_job_is_refused(job, jsonl):
    scored(job, limit=3)
    for changes, message in [
        ({"max_tokens": 9}, "--max-tokens was 1024"),
        ({"mlp": True}, "--mlp was False"),
        ({"data": jsonl(ROWS[::-1], "other.jsonl")}, "other.jsonl line 1 is not the row that was scored"),
        ({"data": jsonl(ROWS[:2], "fewer.jsonl")}, "fewer rows"),
        ({"metrics": "spectra"}, "Did you mean spectrum"),
    ]:
        with pytest.raises(UserError, match=message):
            scored(job, **changes)


def test_every_row_has_a_line_and_cuts_are_reported(job, jsonl, caplog):
    rows = [ROWS[0], {"instruction": "q", "output": ""}, {"instruction": "q" * 30, "output": "a"}, ROWS[5]]
    lines = scored(job, data=jsonl(rows, "mixed.jsonl"), max_tokens=20, metrics="spectrum,ifd")
    assert [(line["row"], line["cut_tokens"], bool(line["ifd"])) for line in lines] == [
        (0, 0, True),
        (1, None, False),
        (2, None, False),
        (3, 4, True),
    ]
    assert [line["row"] for line in tiny.lines_of(job["out"] / "rejected.jsonl")] == [1, 2]
    assert "Cut 1 row at" in caplog.text


def test_a_local_judge_that_talks_nonsense_gives_no_scores(job, tiny_model, caplog):
    judge = tiny_model(chat=True, max_position_embeddings=512)
    result = posttrain.score(**job, metrics="instag", judge=judge, limit=2)
    assert result.missing == {"instag": 2}
    assert "small judge" in caplog.text
    with pytest.raises(UserError, match="must be a chat model"):
        scored(job, metrics="difficulty", out=job["out"] / "other")


def test_residuals_leave_what_length_does_not_explain():
    random = np.random.default_rng(0)
    prompts, responses = random.integers(5, 200, 2000), random.integers(5, 900, 2000)
    own = random.normal(0, 0.1, 2000)
    scores = 3 * responses**0.6 * prompts**0.1 * np.exp(own)
    scores[0] = np.nan
    left = residuals(scores, prompts, responses)
    assert np.isnan(left[0])
    assert left[1:] == pytest.approx(own[1:], abs=0.05)
    assert np.isnan(residuals(scores[:9], prompts[:9], responses[:9])).all()


@pytest.mark.slow
def test_ifd_ranks_rows_as_the_authors_do(shared_data, tmp_path):
    data = shared_data / "quality/wizardlm_instag_lowest.jsonl"
    job = {"model": "openai-community/gpt2", "data": data, "out": tmp_path / "scores"}
    ours = [line["ifd"] for line in scored(job, metrics="ifd", limit=12, template="plain")]
    assert ours == pytest.approx([row["ifd_gpt2"] for row in tiny.lines_of(data)[:12]], rel=1e-3)


def test_a_model_is_known_by_its_weights_and_not_its_path(job, tiny_model, tmp_path):
    scored(job, limit=1)
    shutil.copytree(job["model"], copy := tmp_path / "copy")
    assert len(scored(job, limit=2, model=copy)) == 2
    shutil.copy(f"{tiny_model(initializer_range=0.1)}/model.safetensors", copy)
    with pytest.raises(UserError, match="fingerprint of --model"):
        scored(job, model=copy)
