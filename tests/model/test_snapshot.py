import copy
import gc
import json
import tempfile

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import posttrain
from posttrain import Policy, UserError
from posttrain.cli import main
from tests import tiny, tiny_vision

ROWS = [{"question": f"{n}+{n}?", "answer": str(2 * n)} for n in range(4)]


def edited(folder):
    model = tiny.plain(folder)
    with torch.no_grad():
        next(each for name, each in model.named_parameters() if "q_proj" in name).mul_(3)
    return model


def adapted(folder):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny.plain(folder), config)


def assert_computes_as(policy, model):
    (rollout,) = policy.sample(["Hello"], max_new_tokens=4, ignore_eos=True)
    assert rollout.logprobs == pytest.approx(tiny.plain_logprobs(model, rollout).tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "make"), [("llama", edited), ("llama", adapted), ("mixtral", edited)])
def test_a_policy_has_the_weights_in_memory_and_leaves_them_alone(family, make, tiny_model):
    model = make(tiny_model(family))
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    policy = Policy.load(model, "none")
    assert_computes_as(policy, model)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.to_dict() == config


def test_adapters_that_transformers_loaded_are_merged_and_an_untied_head_is_kept(tiny_model, tmp_path):
    adapted(tiny_model()).save_pretrained(tmp_path / "adapters")
    model = tiny.plain(tmp_path / "adapters")
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
    policy = Policy.load(model, "none")
    assert_computes_as(policy, model)
    assert not policy.network.model.config.tie_word_embeddings


def test_saved_adapters_bring_a_base_that_was_only_in_memory(tiny_model, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    model = edited(tiny_model())
    Policy.load(model, "none", lora_rank=2).save(tmp_path / "saved")
    gc.collect()
    assert not list(scratch.glob("posttrain-*"))
    assert_computes_as(Policy.load(tmp_path / "saved", "none"), model)


def test_a_run_on_objects_resumes_and_stands_alone(tiny_model, tmp_path, jsonl, capfd):
    out, model = tmp_path / "run", edited(tiny_model())
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    settings = {"out": out, "lora_rank": 2, "batch_size": 2, "quant": "none", "lr": 1e-9}
    posttrain.sft(model=model, data=ROWS, steps=1, **settings)
    posttrain.sft(model=edited(tiny_model()), tokenizer=tokenizer, data=list(ROWS), steps=2, **settings)
    assert main(["sft", "--config", str(out / "config.toml")]) == 2
    assert "python:data stands for an object that was given in Python" in capfd.readouterr().err
    with pytest.raises(UserError, match="fingerprint of --model was"):
        posttrain.sft(model=tiny.plain(tiny_model()), data=ROWS, steps=3, **settings)

    assert_computes_as(
        Policy.load(model, "none"), peft.AutoPeftModelForCausalLM.from_pretrained(out / "model")
    )
    assert posttrain.eval(model=out, data=ROWS, max_new_tokens=2).rows == 4
    posttrain.export(out, format="hf", out=tmp_path / "exported")
    posttrain.report(out, out=tmp_path / "report.html")

    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    posttrain.sft(model=tmp_path / "saved", data=jsonl(ROWS), steps=3, **settings)
    assert [line["step"] for line in tiny.lines_of(out / "metrics.jsonl")] == [1, 2, 3]


def test_an_unchanged_model_stands_for_its_own_files(tiny_model, tmp_path, jsonl):
    folder, out = tiny_model(dtype=torch.bfloat16), tmp_path / "run"
    settings = {"out": out, "lora_rank": 2, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer("a call leaves its settings behind", truncation=True, max_length=3)
    posttrain.rl(model=tiny.plain(folder), tokenizer=tokenizer, data=ROWS, steps=1, **settings)
    assert json.loads((out / "model/adapter_config.json").read_text())["base_model_name_or_path"] == folder
    assert posttrain.rl(model=folder, data=jsonl(ROWS), steps=2, **settings).steps == 2


@pytest.mark.slow
def test_scores_are_tied_to_the_weights_and_can_be_selected_from(tiny_model, tmp_path):
    posttrain.score(model=edited(tiny_model()), data=ROWS, out=tmp_path / "scores")
    posttrain.select(tmp_path / "scores", data=ROWS, rows=4, out=tmp_path / "best.jsonl")
    assert sorted(tiny.lines_of(tmp_path / "best.jsonl"), key=str) == ROWS
    with pytest.raises(UserError, match="fingerprint of --model was"):
        posttrain.score(model=adapted(tiny_model()), data=ROWS, out=tmp_path / "scores")


def test_a_vision_language_model_takes_its_processor(tiny_vlm):
    model, processor = tiny_vision.plain(tiny_vlm)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    assert_computes_as(Policy.load(model, "none", tokenizer=processor), model)


def with_head(folder, head):
    model = tiny.plain(folder)
    model.lm_head = head(model.lm_head)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: torch.nn.Linear(2, 2), "of type Linear"),
        (AutoModel.from_pretrained, "LlamaModel, not a causal language model"),
        (lambda folder: tiny.plain(folder).to("meta"), "meta device"),
        (lambda folder: with_head(folder, lambda head: head.to(torch.float8_e4m3fn)), "already quantized"),
        (lambda folder: with_head(folder, torch.nn.Sequential), "lm_head is Sequential"),
    ],
)
def test_an_unusable_model_is_refused(make, message, tiny_model):
    with pytest.raises(UserError, match=message):
        Policy.load(make(tiny_model()))


def test_a_model_with_no_name_needs_its_tokenizer(tiny_model):
    model = AutoModelForCausalLM.from_config(tiny.plain(tiny_model()).config)
    model.name_or_path = ""
    with pytest.raises(UserError, match="as `tokenizer=`"):
        Policy.load(model)
    assert_computes_as(Policy.load(model, "none", tokenizer=tiny_model()), model)
    with pytest.raises(UserError, match="goes with a loaded `model`"):
        Policy.load(tiny_model(), tokenizer=tiny_model())
