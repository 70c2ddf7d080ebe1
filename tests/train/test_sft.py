import math

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

import posttrain
from posttrain import UserError
from posttrain.train.optimizer import Optimizer
from posttrain.train.sft import SFTSettings, SFTTrainer
from posttrain.train.summary import loss_spikes
from tests import tiny
from tests.tiny import loaded

PAIRS = [("2 + 2", "4"), ("Name a colour", "Green, or blue"), ("2 + 2", "four"), ("Hi", "Hello there")]


@pytest.fixture
def job(tiny_model, jsonl, tmp_path):
    data = jsonl({"prompt": prompt, "completion": reply} for prompt, reply in PAIRS)
    return {"model": tiny_model(), "data": data, "out": tmp_path / "run", "batch_size": 2, "lr": 1e-2}


def plain_loss(model, folder, pairs=PAIRS):
    """The mean over all their response tokens, and not the mean of each one's mean."""
    encode = AutoTokenizer.from_pretrained(folder).encode
    examples = [(encode(prompt + "\n"), encode(reply + "<end>")) for prompt, reply in pairs]
    return sum(tiny.plain_loss(model, *each) * len(each[1]) for each in examples) / sum(
        len(reply) for _, reply in examples
    )


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"micro_batch_tokens": 1}),
        ("llama", {"micro_batch_tokens": 40, "gradient_checkpointing": True}),
        ("qwen2", {"shuffle": False}),
        ("gpt2", {"gradient_checkpointing": True}),
        ("gemma2", {}),
        ("qwen3_moe", {"gradient_checkpointing": True}),
    ],
)
def test_loss_and_gradients_are_those_of_transformers(job, tiny_model, tmp_path, family, changes):
    settings = SFTSettings(**job | {"model": tiny_model(family), "batch_size": 4} | changes)
    trainer = loaded(SFTTrainer(settings))
    trainer.optimizer.local.step = lambda lr: 0.0  # which would clear the gradients
    loss = trainer.step()[0]["loss"]

    model = tiny.plain(settings.model)
    (expected := plain_loss(model, settings.model)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert (
        tiny.relative_error(
            tiny.flat_gradient(trainer.policy.parameters()), tiny.flat_gradient(model.parameters())
        )
        < 1e-4
    )


def test_a_run_logs_its_steps_and_saves_what_it_evaluated(job):
    result = posttrain.sft(**job, epochs=4, eval_data=job["data"], eval_every=3)
    lines = tiny.lines_of(job["out"] / "metrics.jsonl")
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 3, 6, 8]
    tokens = 4 * sum(len(prompt) + len(reply) + 2 for prompt, reply in PAIRS)
    assert (lines[-1]["tokens_seen"], lines[-1]["image_tokens_seen"]) == (tokens, 0)
    assert {"loss", "seconds", "params", "flops"} <= lines[1].keys()
    for folder, loss in ((job["model"], result.eval_loss_before), (result.model, result.eval_loss)):
        assert loss == pytest.approx(plain_loss(tiny.plain(folder), folder).item(), rel=1e-4)
    assert result.eval_loss < result.eval_loss_before / 2


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [0.5, 1, 0.775, 0.325, 0.1]),
        ("linear", [0.5, 1, 0.7, 0.4, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1]),
    ],
)
def test_the_learning_rate_warms_up_and_decays_but_is_never_zero(job, schedule, expected):
    posttrain.sft(**job, steps=5, warmup_steps=2, schedule=schedule)
    assert [100 * line["lr"] for line in tiny.lines_of(job["out"] / "metrics.jsonl")] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"quant": "w4a16"}])
def test_a_resumed_run_is_the_unbroken_one(job, tmp_path, monkeypatch, changes):
    job |= {"steps": 5, "checkpoint_every": 2} | changes
    posttrain.sft(**job | {"out": tmp_path / "whole"})
    step = Optimizer.step
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", lambda self, lr: step(self, lr) / (self.steps != 4))
        with pytest.raises(ZeroDivisionError):
            posttrain.sft(**job)
    posttrain.sft(config=job["out"] / "config.toml")
    whole, resumed = (
        load_file(*(tmp_path / name / "model").glob("*.safetensors")) for name in ("whole", "run")
    )
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert [line["step"] for line in tiny.lines_of(job["out"] / "metrics.jsonl")] == [1, 2, 3, 4, 5]


def test_more_steps_continue_and_other_changes_are_refused(job, jsonl):
    posttrain.sft(**job)
    assert posttrain.sft(config=job["out"] / "config.toml", steps=40).steps == 40  # over its epochs
    with pytest.raises(UserError, match="--batch-size was 2"):
        posttrain.sft(**job | {"batch_size": 3}, steps=50)
    with pytest.raises(UserError, match="fingerprint of --data"):
        posttrain.sft(**job | {"data": jsonl([{"prompt": "a", "completion": "b"}], "other.jsonl")}, steps=50)
    with pytest.raises(UserError, match="made by `posttrain sft`"):
        posttrain.rl(model=job["model"], data="builtin:arithmetic", out=job["out"])


@pytest.mark.parametrize("lora_rank", [None, 8])
def test_the_run_is_a_model_that_answers_and_stops_as_it_was_taught(
    job, tiny_model, jsonl, tmp_path, lora_rank
):
    data = jsonl(
        [{"question": "2 + 2", "answer": "4"}, {"question": "Six less one", "answer": "5"}], "sums.jsonl"
    )
    job |= {"model": tiny_model(chat=True), "data": data, "lora_rank": lora_rank}
    result = posttrain.sft(**job, steps=30, benchmark=data, max_new_tokens=8)
    evaluated = posttrain.eval(model=job["out"], data=data, max_new_tokens=8)
    assert (result.benchmarks[0].accuracy, evaluated.accuracy, evaluated.cut_off) == (1, 1, 0)
    assert posttrain.score(model=result.model, data=data, out=tmp_path / "scores").means["loss"] < 0.5
    small = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 4}
    assert posttrain.rl(model=job["out"], data=data, out=tmp_path / "rl", **small).mismatch_max == 0


def test_adapters_load_in_peft(job):
    result = posttrain.sft(**job, steps=4, lora_rank=4, eval_data=job["data"])
    loss = plain_loss(AutoPeftModelForCausalLM.from_pretrained(result.model), result.model).item()
    assert result.eval_loss_before > result.eval_loss == pytest.approx(loss, rel=1e-4)


def test_rows_that_are_left_out_are_saved_with_their_reasons(job, jsonl, caplog):
    pairs = [("q", "a"), ("q", " "), ("q" * 30, "a"), ("q", "a" * 30)]
    data = jsonl(({"prompt": prompt, "completion": reply} for prompt, reply in pairs), "mixed.jsonl")
    result = posttrain.sft(**job | {"data": data}, max_tokens=20)
    assert (result.rows, math.isfinite(result.last_loss)) == (2, True)
    assert [(line["row"], line["reason"]) for line in tiny.lines_of(job["out"] / "rejected.jsonl")] == [
        (1, "empty response"),
        (2, "the prompt alone fills the limit of 20 tokens"),
    ]
    assert "In 1 of 2 rows" in caplog.text and "over --max-tokens" in caplog.text


def test_evaluations_can_be_spaced_by_the_log_of_tokens(job):
    posttrain.sft(**job | {"batch_size": 4}, steps=16, eval_data=job["data"], eval_points=5)
    lines = tiny.lines_of(job["out"] / "metrics.jsonl")
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 1, 2, 4, 8, 16]


def test_gradient_checkpointing_comes_on_when_memory_is_short(job, monkeypatch):
    def plan(**changes):
        (trainer := SFTTrainer(SFTSettings(**job, **changes))).prepare()
        return trainer.plan

    monkeypatch.setattr("posttrain.train.memory.surplus", lambda: 0)
    roomy = plan()
    assert not roomy.gradient_checkpointing
    assert plan(memory_gb=(roomy.peak_bytes - 1000) / 1e9).gradient_checkpointing
    with pytest.raises(UserError, match="--lora-rank 16"):
        plan(memory_gb=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 2, "epochs": 1}, "not both"),
        ({"vision_lr": 1e-5}, "needs a vision-language --model"),
        ({"language_lr": 0}, "nothing is left to train"),
        ({"template": "chat"}, "no chat template"),
        ({"eval_points": 3}, "need --eval-data"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_a_folder_is_made(job, changes, message):
    with pytest.raises(UserError, match=message):
        posttrain.sft(**job | changes)
    assert not job["out"].exists()


def test_a_spike_is_well_above_the_steps_before():
    assert loss_spikes([9, 2, 2, 2, 2, 2.9, 3.1, 2]) == 1
