import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.model import verify
from posttrain.model.vision import ImageStore
from posttrain.train.sft import SFTSettings, SFTTrainer
from tests import tiny, tiny_vision
from tests.tiny import loaded

ROWS = [
    {"images": ["0.png"], "question": "Colour?", "answer": "red"},
    {"images": ["1.png"], "question": "Colour?", "answer": "blue"},
    {"images": ["1.png", "0.png"], "question": "Same?", "answer": "no"},
    {"images": [], "question": "Awake?", "answer": "yes"},
]


@pytest.fixture
def job(tiny_vlm, jsonl, tmp_path):
    for number, (channel, size) in enumerate([(0, (20, 30, 3)), (2, (50, 40, 3))]):
        pixels = np.random.default_rng(number).integers(0, 60, size, dtype=np.uint8)
        pixels[..., channel] += 190
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    return {"model": tiny_vlm, "data": jsonl(ROWS), "out": tmp_path / "run", "batch_size": 4, "lr": 3e-3}


def images_of(row, folder):
    return [Image.open(folder / name) for name in row["images"]]


def plain_loss(model, processor, folder, written=" {}<turn>"):
    total = count = 0
    for row in ROWS:
        answer = written.format(row["answer"])
        inputs = tiny_vision.asked(processor, row["question"], images_of(row, folder), answer)
        tokens, labels = len(processor.tokenizer.encode(answer)), inputs["input_ids"].clone()
        labels[:, :-tokens] = -100
        total, count = total + tokens * model(**inputs, labels=labels).loss, count + tokens
    return total / count


@pytest.mark.parametrize(
    "changes", [{}, {"vision_lr": 1e-4}, {"split_images": True, "micro_batch_tokens": 1}]
)
def test_loss_and_gradients_are_those_of_transformers(job, tmp_path, changes):
    settings = SFTSettings(**job | changes)
    trainer = loaded(SFTTrainer(settings))
    trainer.optimizer.local.step = lambda lr: 0.0
    metrics, _ = trainer.step()

    model, processor = tiny_vision.plain(settings.model)
    processor.image_processor.do_image_splitting = "split_images" in changes
    model.model.vision_model.requires_grad_("vision_lr" in changes)
    (expected := plain_loss(model, processor, tmp_path)).backward()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = (
        trainer.policy.network.parameters(),
        {name: each for name, each in model.named_parameters() if each.requires_grad},
    )
    assert ours.keys() == theirs.keys()
    for part in ("text_model", "connector", "vision_model")[: 3 if "vision_lr" in changes else 2]:
        gradients = (
            tiny.flat_gradient(each for name, each in side.items() if part in name) for side in (ours, theirs)
        )
        assert tiny.relative_error(*gradients) < 1e-3


@pytest.mark.parametrize("joined", [False, True])
def test_it_learns_to_see_and_plain_transformers_gives_the_same_answers(
    job, tiny_model, tiny_tower, tmp_path, joined
):
    job |= {"model": tiny_model(), "vision_tower": tiny_tower, "image_tokens": 4} if joined else {}
    result = posttrain.sft(**job, steps=40, schedule="constant", benchmark=job["data"], max_new_tokens=8)
    [benchmark] = result.benchmarks
    assert (benchmark.accuracy, benchmark.majority, benchmark.open.rows, benchmark.yes_no.majority) == (
        1,
        0.25,
        2,
        0.5,
    )
    assert posttrain.eval(model=job["out"], data=job["data"], max_new_tokens=8).accuracy >= 0.75
    last = tiny.lines_of(job["out"] / "metrics.jsonl")[-1]
    assert last["image_tokens_seen"] == 40 * 4 * 4 == last["tokens_seen"] - last["text_tokens_seen"]

    model, processor = tiny_vision.plain(result.model)
    assert not getattr(processor.image_processor, "do_image_splitting", False)
    for row in ROWS:
        inputs = tiny_vision.asked(processor, row["question"], images_of(row, tmp_path))
        output = model.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert processor.decode(output, skip_special_tokens=True).strip() == row["answer"]


@pytest.mark.parametrize("family", ["gpt2", "granite"])
def test_a_tower_joins_any_family_and_chat_template(job, tiny_model, tiny_tower, tmp_path, family):
    job |= {"model": tiny_model(family, chat=True), "vision_tower": tiny_tower, "eval_data": job["data"]}
    result = posttrain.sft(**job, steps=1)
    assert result.eval_loss == pytest.approx(
        plain_loss(*tiny_vision.plain(result.model), tmp_path).item(), rel=1e-4
    )
    assert posttrain.sft(**job, steps=2).steps == 2


def test_an_image_is_never_a_joined_models_first_token(job, tiny_model, tiny_tower, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    AutoTokenizer.from_pretrained(base, bos_token="<turn>").save_pretrained(base)  # it adds none to a text
    job |= {"model": base, "vision_tower": tiny_tower, "eval_data": job["data"]}
    result = posttrain.sft(**job, steps=1)
    model, processor = tiny_vision.plain(result.model)
    ids = tiny_vision.asked(processor, "Colour?", images_of(ROWS[0], tmp_path))["input_ids"][0]
    assert ids[:2].tolist() == [tiny.TURN, processor.image_token_id]
    assert result.eval_loss == pytest.approx(
        plain_loss(model, processor, tmp_path, "{}<end>").item(), rel=1e-4
    )


def test_a_frozen_tower_sees_each_image_once(job, monkeypatch):
    seen, pixels = [], ImageStore.pixels
    monkeypatch.setattr(ImageStore, "pixels", lambda self, key: seen.append(key) or pixels(self, key))
    posttrain.sft(**job, epochs=3, eval_data=job["data"])
    assert len(seen) == 2


def test_each_part_has_its_own_learning_rate(job):
    rates = {"vision_model": 1e-4, "connector": 1e-2, "text_model": 0}
    result = posttrain.sft(
        **job, steps=1, vision_lr=1e-4, projector_lr=1e-2, language_lr=0, optimizer_state="fp32"
    )
    before, after = (tiny_vision.plain(folder)[0].state_dict() for folder in (job["model"], result.model))
    for part, rate in rates.items():  # AdamW's first step is as long as its rate
        moved = max(float((after[name] - before[name]).abs().max()) for name in before if part in name)
        assert moved == pytest.approx(rate, rel=0.01)


def test_adapters_of_a_vision_language_model_load_in_peft(job, tmp_path):
    result = posttrain.sft(**job, steps=3, lora_rank=2, eval_data=job["data"])
    model, processor = tiny_vision.plain(job["model"])
    processor.image_processor.do_image_splitting = False
    loss = plain_loss(PeftModel.from_pretrained(model, result.model), processor, tmp_path).item()
    assert result.eval_loss_before > result.eval_loss == pytest.approx(loss, rel=1e-4)
    assert posttrain.eval(model=job["out"], data=job["data"], max_new_tokens=2).rows == 4


def test_bytes_in_parquet_are_the_same_data_as_paths(job, tmp_path):
    rows = [
        row | {"images": [{"bytes": (tmp_path / name).read_bytes()} for name in row["images"]]}
        for row in ROWS
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert posttrain.check(tmp_path / "rows.parquet").digest == posttrain.check(job["data"]).digest


def test_image_tokens_are_never_cut_or_trained_and_must_match_their_placeholders(job, jsonl):
    later = [
        {"role": role, "content": text}
        for role, text in [("user", "q"), ("assistant", "a"), ("user", "<image>"), ("assistant", "b")]
    ]
    rows = [{"messages": later, "images": ["0.png"]}, {"messages": later, "images": ["0.png", "1.png"]}]
    data = jsonl(rows, "chats.jsonl")
    checked = posttrain.check(data, model=job["model"])
    assert [span.text for span in checked.view if span.trained] == [" a<turn>", " b<turn>"]
    assert [(each.row, each.reason) for each in checked.rejected] == [(1, "2 images for 1 image placeholder")]
    assert (
        "an image does not fit" in posttrain.check(data, model=job["model"], max_tokens=30).rejected[0].reason
    )
    stray = jsonl([{"question": "<image>", "answer": "a"}], "stray.jsonl")
    assert "0 images for 1" in posttrain.check(stray, model=job["model"]).rejected[0].reason


def test_rl_on_images_is_exact(job, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def f(completions, **kwargs):\n    return list(range(len(completions)))"
    )
    sizes = {"steps": 2, "prompts_per_step": 4, "group_size": 2, "max_new_tokens": 4, "kl": 0.1}
    result = posttrain.rl(
        model=job["model"], data=job["data"], out=job["out"], reward=f"{tmp_path}/reward.py:f", **sizes
    )
    assert (result.mismatch_max, result.updates) == (0, 2)


def test_an_untested_family_is_compared_with_transformers_on_an_image(job, monkeypatch):
    monkeypatch.setattr(verify, "TESTED_VISION_FAMILIES", frozenset())
    assert posttrain.Policy.load(job["model"]).exact
    monkeypatch.setattr("posttrain.model.vision.Vision._run_tower", lambda self, key: torch.ones(1, 16, 24))
    with pytest.raises(UserError, match="differ from those of transformers"):
        posttrain.Policy.load(job["model"])


def test_what_cannot_be_joined_or_seen_is_refused(job, tiny_model, tiny_tower):
    text = job | {"model": tiny_model()}
    for settings, message in [
        (text | {"vision_tower": tiny_tower, "image_tokens": 9}, "one of 16, 4, 1"),
        (text | {"vision_tower": tiny_model()}, "not a vision transformer"),
        (job | {"vision_tower": tiny_tower}, "has a vision tower already"),
        (text | {"limit": 2}, r"not a vision-language model \(.*line 1"),
    ]:
        with pytest.raises(UserError, match=message):
            posttrain.sft(**settings)
