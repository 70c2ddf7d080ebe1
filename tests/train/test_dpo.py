import math

import pytest
import torch

import posttrain
from posttrain import UserError
from posttrain.train.dpo import DPOSettings, DPOTrainer
from tests import tiny
from tests.jobs import metrics, outcome

PAIRS = [("2 + 2?", "4", "Five, I think"), ("A colour?", "Green", "Loud"), ("Hi", "Hello there", "Go away")]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def said(role, text):
    return {"role": role, "content": text}


LAYOUTS = {
    "TRL, messages": lambda q, a, b: {
        "prompt": [said("user", q)],
        "chosen": [said("assistant", a)],
        "rejected": [said("assistant", b)],
    },
    "TRL, text": lambda q, a, b: {"prompt": q, "chosen": a, "rejected": b},
    "TRL, no prompt": lambda q, a, b: {
        "chosen": [said("user", q), said("assistant", a)],
        "rejected": [said("user", q), said("assistant", b)],
    },
    "UltraFeedback": lambda q, a, b: {"prompt": q} | LAYOUTS["TRL, no prompt"](q, a, b),
    "Alpaca": lambda q, a, b: {"instruction": q, "input": "", "chosen": a, "rejected": b},
    "ShareGPT": lambda q, a, b: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": b},
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny.save(folder, "llama")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture
def job(model, jsonl, tmp_path):
    data = jsonl(LAYOUTS["TRL, messages"](*each) for each in PAIRS)
    return {"model": model, "data": data, "out": tmp_path / "run", "batch_size": 3, "lr": 1e-3, "steps": 2}


def ready(job):
    trainer = tiny.loaded(DPOTrainer(DPOSettings(**job)))
    trainer.before_training({}, 0)
    return trainer


def texts(trainer):
    decode = trainer.source.tokenizer.hf.decode
    return [(decode(each.prompt_ids), decode(each.trained(each.token_ids))) for each in trainer.batch(1)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pairs(job, jsonl, layout, caplog):
    data = jsonl((LAYOUTS[layout](*each) for each in PAIRS), "other.jsonl")
    expected = [(f"user:{q}<end>assistant:", f"{reply}<end>") for q, *replies in PAIRS for reply in replies]
    assert texts(ready(job | {"data": data, "shuffle": False})) == expected
    assert "WARNING" not in caplog.text


def test_earlier_turns_are_part_of_the_prompt(job, jsonl):
    before = [said("user", "Hi"), said("assistant", "Yes?"), said("user", "Go")]
    data = jsonl(
        [{"chosen": [*before, said("assistant", "A")], "rejected": [*before, said("assistant", "B")]}]
    )
    prompt = "user:Hi<end>assistant:Yes?<end>user:Go<end>assistant:"
    assert texts(ready(job | {"data": data})) == [(prompt, "A<end>"), (prompt, "B<end>")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Hi", "chosen": "Same", "rejected": "Same"}, "are the same"),
        ({"prompt": "Hi", "chosen": "Yes"}, "rejected"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": None}, "rejected"),
    ],
)
def test_a_row_that_is_no_pair_is_refused(job, jsonl, row, cause):
    with pytest.raises(UserError, match=cause):
        posttrain.dpo(**job | {"data": jsonl([row], "bad.jsonl")})


@pytest.mark.slow
def test_the_loss_and_gradient_are_trls(job, model, tmp_path):
    import trl
    from datasets import Dataset

    config = trl.DPOConfig(output_dir=tmp_path / "trl", use_cpu=True, bf16=False, beta=0.3, report_to="none")
    rows = Dataset.from_list(tiny.lines_of(job["data"]))
    theirs = trl.DPOTrainer(tiny.plain(model), tiny.plain(model), args=config, train_dataset=rows)
    ours = ready(job | {"beta": 0.3, "micro_batch_tokens": 50})
    with torch.no_grad():  # At the start every margin is 0, whatever the code does.
        for parameters in (ours.policy.parameters(), theirs.model.parameters()):
            for seed, each in enumerate(parameters):
                each.add_(0.01 * tiny.random(*each.shape, seed=seed))
    expected = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    expected.backward()
    assert abs(expected.item() - math.log(2)) > 0.01
    assert ours.backward(ours.batch(1), 0) == pytest.approx(expected.item(), rel=1e-4)
    gradients = (tiny.flat_gradient(each.parameters()) for each in (ours.policy, theirs.model))
    assert tiny.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize(
    "changes", [{}, {"quant": "w4a8", "lora_rank": 4, "lora_base": "packed", "lr": 5e-3}]
)
def test_it_learns_the_preference_and_a_longer_run_keeps_the_first_reference(job, tmp_path, changes):
    job |= changes | {"batch_size": 1, "schedule": "constant", "steps": 7}
    assert "chosen reply in 100.0% of " in str(
        posttrain.dpo(**job | {"out": tmp_path / "seen"}, eval_data=job["data"])
    )
    posttrain.dpo(**job)
    assert metrics(job["out"])[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    for steps in (1, 7):
        posttrain.dpo(**job | {"out": tmp_path / "resumed", "steps": steps})
    assert outcome(tmp_path / "resumed") == outcome(job["out"])


def test_a_column_that_was_given_another_role_is_named(jobs):
    pairs = jobs.write("preferences", [{"prompt": "A tree?", "chosen": "Elm", "rejected": "Cod"}])
    with pytest.raises(UserError, match=r"no rejected column\. 'rejected' is given as the chosen"):
        posttrain.dpo(**jobs.sft("run", data=pairs, column=["chosen=rejected"]))
