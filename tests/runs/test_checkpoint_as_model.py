import shutil

import pytest
import torch

import posttrain
from posttrain import UserError
from posttrain.model import ModelSource
from tests.jobs import Jobs, outcome


@pytest.fixture
def jobs(tmp_path, tiny_model):
    return Jobs(tmp_path, tiny_model())


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}])
def test_a_checkpoint_is_the_model_of_a_run_that_ended_there(jobs, changes, caplog):
    shared = {"quant": "w4a16", "schedule": "constant", "warmup_steps": 0} | changes
    posttrain.sft(**jobs.sft("long", checkpoint_every=1, **shared))
    posttrain.sft(**jobs.sft("short", steps=2, **shared))
    [checkpoint] = (jobs.folder / "long" / "checkpoints").glob("step-000002-*")
    expected, fingerprints = ModelSource(jobs.folder / "short"), ModelSource(checkpoint).fingerprints()
    assert posttrain.eval(model=checkpoint, data=jobs.problems, max_new_tokens=2).quant == "w4a16"
    assert not posttrain.export(checkpoint, format="hf", out=jobs.folder / "exported").notes
    assert "for 2 steps" in (jobs.folder / "exported" / "README.md").read_text()
    assert "logs end" not in caplog.text

    shutil.rmtree(jobs.folder / "long" / "model")  # as after a kill
    source = ModelSource(checkpoint)
    assert source.fingerprints() == fingerprints
    assert source.tokenizer.hf.chat_template == expected.tokenizer.hf.chat_template is not None
    for name, model in (("from_checkpoint", checkpoint), ("from_run", jobs.folder / "short")):
        posttrain.sft(**jobs.sft(name, model=model, steps=1, lora_rank=2))
    assert outcome(jobs.folder / "from_checkpoint") == outcome(jobs.folder / "from_run")

    shutil.rmtree(jobs.folder / "long")  # The new adapters outlive the checkpoint that they began from.
    loaded = (ModelSource(jobs.folder / name).load().state_dict() for name in ("from_checkpoint", "from_run"))
    torch.testing.assert_close(*loaded, rtol=0, atol=0)


def test_a_checkpoint_that_cannot_be_a_model_says_why(jobs):
    base = shutil.copytree(jobs.model, jobs.folder / "base")
    posttrain.sft(**jobs.sft("run", model=base, steps=1))
    [checkpoint] = (jobs.folder / "run" / "checkpoints").iterdir()
    with pytest.raises(UserError, match=f"last two checkpoints, here {checkpoint.name}"):
        ModelSource(checkpoint.with_name("step-000009-00000000.safetensors"))
    with pytest.raises(UserError, match="not in the checkpoints/ of a run folder"):
        ModelSource(shutil.copy(checkpoint, base))
    (jobs.folder / "run" / "model").rename(jobs.folder / "trained")
    shutil.copy(jobs.folder / "trained" / "model.safetensors", base)
    with pytest.raises(UserError, match="the second has changed"):
        ModelSource(checkpoint)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    with pytest.raises(UserError, match="is damaged"):
        ModelSource(checkpoint)
