import json
import shutil
from pathlib import Path

import pytest
import torch

import posttrain
from posttrain import Policy, UserError

CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def with_own_code(tiny_model, tmp_path, monkeypatch):
    """A model's folder, and a file that its code makes when it runs."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = Path(shutil.copytree(tiny_model(), tmp_path / "model")), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, mark


def test_a_models_own_code_runs_only_when_trusted(with_own_code, tiny_model, jsonl, tmp_path):
    folder, mark = with_own_code
    job = {"model": folder, "data": jsonl([{"question": "1 + 1?", "answer": "2"}])}
    for command in (posttrain.rl, posttrain.sft, posttrain.score):
        with pytest.raises(UserError, match="--trust-remote-code"):
            command(**job, out=tmp_path / command.__name__)
    assert not mark.exists()

    trusted = Policy.load(folder, trust_remote_code=True)
    assert mark.exists()
    assert trusted.sample(["a"], max_new_tokens=4) == Policy.load(tiny_model()).sample(
        ["a"], max_new_tokens=4
    )
    run = posttrain.sft(**job, out=tmp_path / "run", trust_remote_code=True).out
    with pytest.raises(UserError, match="--trust-remote-code"):  # trust is never inherited from a folder
        posttrain.eval(model=run, data=job["data"], max_new_tokens=2)
    assert posttrain.eval(model=run, data=job["data"], max_new_tokens=2, trust_remote_code=True).rows == 1
    assert posttrain.check(job["data"], model=run, trust_remote_code=True).unit == "tokens"
    exported = posttrain.export(run, format="hf", out=tmp_path / "hf", trust_remote_code=True)
    assert Policy.load(exported.out, trust_remote_code=True).exact


def test_pickled_weights_are_never_loaded(tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "model"))
    torch.save(Policy.load(folder).network.model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        Policy.load(folder)
