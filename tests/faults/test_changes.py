"""Models that change or move, runs that move or fall behind, and users' own files."""

import json
import os
import pty
import shutil
import signal
from pathlib import Path

import pytest
from transformers import GenerationConfig

import posttrain
from posttrain import UserError
from posttrain.runs import trained_settings
from posttrain.runs.checkpoints import RECORD
from posttrain.train.sft import SFTTrainer
from tests.forks import arguments
from tests.jobs import metrics, weights


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_adapters_follow_a_moved_base_and_refuse_a_changed_one(jobs):
    base, run = shutil.copytree(jobs.model, jobs.folder / "base"), jobs.folder / "run"
    posttrain.sft(**jobs.sft("run", model=base, lora_rank=2, steps=1))
    base = base.rename(jobs.folder / "moved")
    with pytest.raises(UserError, match="base_model_name_or_path"):
        posttrain.Policy.load(run)
    edit(run / "model/adapter_config.json", base_model_name_or_path=str(base))
    posttrain.export(run, format="hf", out=jobs.folder / "a")
    posttrain.sft(config=run / "config.toml", model=base, steps=2)
    assert (run / "model/adapter_config.json.yours-1").is_file()

    (base / "chat_template.jinja").write_text("{{ messages[0].content }}{{ messages[1:] }}")
    with pytest.raises(UserError, match="--model's chat template was"):
        posttrain.sft(config=run / "config.toml", template="plain")
    (base / "chat_template.jinja").unlink()
    raw = bytearray((base / "model.safetensors").read_bytes())
    raw[-4] ^= 1
    (base / "model.safetensors").write_bytes(raw)
    with pytest.raises(UserError, match="fingerprint of --model was"):
        posttrain.sft(config=run / "config.toml", steps=3)
    with pytest.raises(UserError, match="another base model: the weights"):
        posttrain.export(run, format="hf", out=jobs.folder / "b")


def test_a_copied_run_resumes_where_it_lies_and_keeps_the_users_files(jobs):
    posttrain.sft(**jobs.sft("run", steps=None, epochs=0.4))
    copy = shutil.copytree(jobs.folder / "run", jobs.folder / "copy")
    (copy / "model/README.md").write_text("notes")
    posttrain.sft(config=copy / "config.toml", steps=3)
    assert (len(metrics(jobs.folder / "run")), len(metrics(copy))) == (2, 3)
    assert (copy / "model/README.md").read_text() == "notes"
    assert trained_settings(copy / "model")["steps"] == 3


@pytest.mark.parametrize(("recorded", "rank"), [(True, 0), (False, 0), (False, 2)])
def test_a_model_that_a_kill_left_behind_states_its_own_step(jobs, caplog, recorded, rank):
    run = jobs.folder / "run"
    posttrain.sft(**jobs.sft("run", steps=1, lora_rank=rank))
    early = shutil.copytree(run / "model", jobs.folder / "early")
    posttrain.sft(**jobs.sft("run", steps=2, lora_rank=rank))
    shutil.rmtree(run / "model")
    early.rename(run / "model")
    if not recorded:
        (run / "model" / RECORD).unlink()
    card = Path(posttrain.export(run, format="hf", out=jobs.folder / "out").card).read_text()
    assert "for 1 step." in card and "are those of step 1" in caplog.text


def test_the_model_and_its_export_sample_as_the_run_did(jobs):
    base = shutil.copytree(jobs.model, jobs.folder / "base")
    edit(base / "generation_config.json", do_sample=True, top_k=20, repetition_penalty=1.3)
    posttrain.rl(**jobs.rl("run", model=base, steps=1, temperature=0.7, top_p=0.9, stop="!", lora_rank=2))
    posttrain.export(jobs.folder / "run", format="hf", out=jobs.folder / "out")
    for folder in ("run/model", "out"):
        saved = GenerationConfig.from_pretrained(jobs.folder / folder)
        assert (saved.temperature, saved.top_p, saved.top_k) == (0.7, 0.9, 0)
        assert saved.repetition_penalty is None
        assert saved.stop_strings is None  # They would make a plain call of `generate` fail.


def test_a_closed_terminal_saves_the_run(jobs, forks, monkeypatch):
    step, terminal = SFTTrainer.step, []

    def hangs_up(self):
        os.close(terminal[0])
        signal.raise_signal(signal.SIGHUP)
        return step(self)

    def work():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        terminal.extend(pty.openpty())
        os.dup2(terminal[1], 2)
        return posttrain.cli.main(arguments("sft", **jobs.sft("run")))

    monkeypatch.setattr(SFTTrainer, "step", hangs_up)
    assert forks.start(work).wait() == 130
    assert weights(jobs.folder / "run") and len(metrics(jobs.folder / "run")) == 1
