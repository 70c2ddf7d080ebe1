"""What each release stored still opens and resumes. Expected values are read from the stored files."""

import json
import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import posttrain
from posttrain.core.errors import FORMATS
from tests.compatibility.stored import STORED, unpack
from tests.tiny import lines_of

RELEASES = sorted(STORED.iterdir())
RUNS = [("rl", "rl"), ("sft", "sft"), ("sft", "lora"), ("sft", "packed")]


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda release: release.name)
def release(request, tmp_path, monkeypatch):
    unpack(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def weights(folder):
    [file] = Path(folder).glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def stored(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.parametrize(("command", "run"), RUNS)
def test_a_run_is_restored_from_its_checkpoint_and_continues(command, run):
    if not Path(run).exists():
        pytest.skip("this release had no such run")
    train, trained, logged = (
        getattr(posttrain, command),
        weights(f"{run}/model"),
        lines_of(f"{run}/metrics.jsonl"),
    )
    shutil.rmtree(f"{run}/model")
    train(config=f"{run}/config.toml")
    assert torch.equal(weights(f"{run}/model"), trained)

    train(config=f"{run}/config.toml", steps=3)
    *earlier, added = lines_of(f"{run}/metrics.jsonl")
    assert earlier == logged
    assert added["step"] == 3
    assert added["tokens_seen"] > logged[-1]["tokens_seen"]
    # A third step of Adam moves no weight by much more than the learning rate.
    assert 0 < (weights(f"{run}/model") - trained).abs().max() < 0.012


@pytest.mark.parametrize("run", ["rl", "lora"])
def test_a_run_is_a_model(run):
    assert posttrain.eval(model=run, data="rows.jsonl", max_new_tokens=1, limit=2).rows == 2


def test_scores_can_be_selected_from_and_added_to():
    before = lines_of("scores/scores.jsonl")
    posttrain.select("scores", by="effective_rank", rows=1, out="best.jsonl")
    best = max(before, key=lambda line: line["effective_rank"])["row"]
    assert lines_of("best.jsonl") == [lines_of("rows.jsonl")[best]]
    posttrain.score(config="scores/config.toml", limit=5)
    norms = [line["nuclear_norm"] for line in lines_of("scores/scores.jsonl")]
    assert (len(norms), norms[:4]) == (5, [line["nuclear_norm"] for line in before])


def test_a_fit_forecasts_and_plans():
    """The stored curve is 0.8 / samples^0.25."""
    assert posttrain.forecast("fit.json", at="samples=16").value == pytest.approx(0.4, abs=0.003)
    assert posttrain.plan("fit.json", target=0.4).best.at["samples"] == pytest.approx(16, rel=0.03)


def test_finished_jobs_are_not_run_again():
    [job] = posttrain.sweep("sweep.toml", out="sweep").jobs
    assert job.result == stored("sweep/jobs/run.json")["result"]
    trial = posttrain.trial(
        "scores", by="length", eval_data="rows.jsonl", tokens=30, steps=1, seeds=2, out="trial"
    )
    losses = [stored(f"trial/jobs/length-{seed}.json")["result"]["eval_loss"] for seed in (0, 1)]
    assert {arm.by: arm.eval_loss.value for arm in trial.arms}["length"] == pytest.approx(sum(losses) / 2)
    assert not list(Path().glob("*/jobs/*.log"))  # a job that starts leaves one


def test_a_sweep_of_the_first_release_goes_on_with_its_defaults():
    if "fingerprint_version" in stored("rl/posttrain.json"):
        pytest.skip("this is not the first release")
    shutil.copytree("rl", "sweep/runs/seed=0")
    settings = {name: value for name, value in stored("rl/posttrain.json")["settings"].items() if value}
    shared = {name: settings[name] for name in settings.keys() - {"out", "lr", "backward"}}
    Path("sweep.toml").write_text(
        tomli_w.dumps({"command": "rl", "settings": shared, "grid": {"seed": [0, 1]}})
    )
    posttrain.sweep("sweep.toml", out="sweep")
    later = stored("sweep/runs/seed=1/posttrain.json")["settings"]
    assert (later["lr"], later["backward"]) == (3e-6, "integer")


NEWER = {
    "resuming": ("run", "rl/posttrain.json", lambda: posttrain.rl(config="rl/config.toml")),
    "loading": ("run", "sft/posttrain.json", lambda: posttrain.Policy.load("sft")),
    "fitting": ("run", "rl/posttrain.json", lambda: posttrain.fit("rl", law="rl-data")),
    "selecting": ("run", "scores/posttrain.json", lambda: posttrain.select("scores", rows=1, out="a.jsonl")),
    "sweeping": ("run", "sweep/posttrain.json", lambda: posttrain.sweep("sweep.toml", out="sweep")),
    "a job": ("job", "sweep/jobs/run.json", lambda: posttrain.sweep("sweep.toml", out="sweep")),
    "forecasting": ("fit", "fit.json", lambda: posttrain.forecast("fit.json", at="samples=16")),
}


@pytest.mark.parametrize("use", NEWER)
def test_a_newer_format_is_refused(use):
    kind, path, action = NEWER[use]
    assert 1 <= stored(path)["format"] <= FORMATS[kind]
    newer = json.dumps(stored(path) | {"format": FORMATS[kind] + 1})
    Path(path).write_text(newer)
    with pytest.raises(posttrain.UserError, match=rf"newer posttrain \({kind} format {FORMATS[kind] + 1};"):
        action()
    assert Path(path).read_text() == newer


def test_each_current_format_has_a_stored_example():
    examples = {"run": "rl/posttrain.json", "fit": "fit.json", "job": "sweep/jobs/run.json"}
    for kind, version in FORMATS.items():
        assert version in {stored(release / examples[kind])["format"] for release in RELEASES}, kind


@pytest.mark.parametrize("command", ["rl", "sft"])
def test_a_run_says_so_if_it_now_trains_on_text_that_it_had_tidied(command, caplog):
    """Version 0.1.0 stripped the padding, so these rows have the digest that it stored."""
    if "fingerprint_version" in stored("rl/posttrain.json"):
        pytest.skip("later releases train on the text as it is written")
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace('"1 + 2?"', '"  1 + 2?"'))
    assert getattr(posttrain, command)(config=f"{command}/config.toml", steps=3).steps == 3
    assert "altered or dropped part of at least 1 row" in caplog.text


@pytest.mark.parametrize("command", ["rl", "sft"])
def test_a_run_refuses_data_that_has_changed(command):
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("1 + 2?", "1 + 7?"))
    with pytest.raises(posttrain.UserError, match="the fingerprint of --data"):
        getattr(posttrain, command)(config=f"{command}/config.toml", steps=3)


def test_a_four_bit_run_from_before_calibration_keeps_plain_rounding():
    manifest = stored("sft/posttrain.json")
    if manifest["format"] > 1:
        pytest.skip("this release calibrates")
    manifest["settings"]["quant"] = "w4a8"
    Path("sft/posttrain.json").write_text(json.dumps(manifest))
    assert posttrain.sft(config="sft/config.toml", quant="w4a8", steps=3).steps == 3
    assert not list(Path().rglob("calibration.*"))
