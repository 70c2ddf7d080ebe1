"""A reward gets from `rl` what it gets from TRL's own trainer."""

import pickle
import runpy

import pytest
from transformers import AutoTokenizer

import posttrain

pytestmark = pytest.mark.slow

RECORDER = """
import pickle
def f(**given):
    kept = {name: value if isinstance(value, list) else None for name, value in given.items()}
    with open(__file__ + ".pickle", "wb") as file:
        pickle.dump(kept | {"trainer_state": given["trainer_state"].global_step}, file)
    return [float(at) for at in range(len(given["completions"]))]
"""


@pytest.mark.parametrize(("chat_model", "chat_data"), [(False, False), (True, False), (True, True)])
def test_the_arguments_are_trls(tiny_model, jsonl, tmp_path, chat_model, chat_data):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, file = tiny_model(chat=chat_model), tmp_path / "recorder.py"
    file.write_text(RECORDER)
    prompts = [[{"role": "user", "content": text}] if chat_data else text for text in ("1 + 1?", "2 + 2?")]
    rows = [{"prompt": prompt, "level": at, "tags": ["a", str(at)]} for at, prompt in enumerate(prompts)]
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<end>")

    def recorded():
        given = pickle.loads((tmp_path / "recorder.py.pickle").read_bytes())
        for completion, ids in zip(given.pop("completions"), given.pop("completion_ids"), strict=True):
            text = tokenizer.decode(ids, skip_special_tokens=True)
            assert completion == ([{"role": "assistant", "content": text}] if chat_data else text)
            assert type(ids) is list and {type(each) for each in ids} == {int}
        return given

    sizes = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 4, "shuffle": False}
    template = "chat" if chat_data else "plain"
    posttrain.rl(
        model=model, data=jsonl(rows), out=tmp_path / "a", reward=f"{file}:f", template=template, **sizes
    )
    ours = recorded()
    config = trl.GRPOConfig(
        tmp_path / "b",
        max_steps=1,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=4,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    function, data = runpy.run_path(str(file))["f"], datasets.Dataset.from_list(rows)
    trl.GRPOTrainer(model, function, config, data, processing_class=tokenizer).train()
    assert ours == recorded()
