import json

import pytest

import posttrain
from posttrain import UserError
from posttrain.commands.sweep import Sweep
from posttrain.runs.jobs import Runner

GRID = """
command = "rl"
[settings]
data = "builtin:arithmetic"
seed = 9
[grid]
seed = [0, 1]
[[case]]
model = "org/small"
labels = { pretrain_tokens = 2e12 }
[[case]]
name = "../large"
model = "org/large"
group-size = 4
"""


def read(tmp_path, text):
    (tmp_path / "sweep.toml").write_text(text)
    return Sweep.read(tmp_path / "sweep.toml")


def test_each_case_is_crossed_with_the_grid(tmp_path):
    sweep = read(tmp_path, GRID)
    assert [job.name for job in sweep.jobs] == [
        "small,seed=0",
        "small,seed=1",
        "_large,seed=0",
        "_large,seed=1",
    ]
    assert sweep.jobs[3].settings == {
        "data": "builtin:arithmetic",
        "seed": 1,
        "model": "org/large",
        "group_size": 4,
    }
    assert sweep.labels["small,seed=1"] == {"pretrain_tokens": 2e12}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rl"', '"eval"', "command: input should be"),
        ("[0, 1]", "0", "grid.seed: input should be a valid list"),
        ("[0, 1]", "[]", "makes 0 jobs"),
        ("[0, 1]", "[0, 0]", "2 jobs would be called"),
        ("group-size = 4", "group-sise = 4", "job _large,seed=0: Unknown setting"),
        ("group-size = 4", "seed = 4", "in both"),
        ("seed = 9", "out = 'x'", "sets out itself"),
        ("group-size = 4", "[[fit]]\nlaw = 'best'", r"\[\[fit\]\]: --law"),
    ],
)
def test_a_faulty_file_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(UserError, match=f"sweep.toml: .*{message}"):
        read(tmp_path, GRID.replace(old, new))


@pytest.mark.slow
def test_a_sweep_survives_a_failed_job_ends_in_a_fit_and_resumes(tiny_model, jsonl, tmp_path, monkeypatch):
    data = jsonl({"prompt": f"q{n}", "completion": "abc"} for n in range(8))
    models = json.dumps([tiny_model(), tiny_model(num_hidden_layers=1), str(tmp_path / "missing")])
    settings = f"data = '{data}'\neval_data = '{data}'\nsteps = 12\neval_every = 1\nlr = 1e-3"
    (file := tmp_path / "sweep.toml").write_text(
        f"command = 'sft'\n[settings]\n{settings}\n[grid]\nmodel = {models}"
    )
    result = posttrain.sweep(file, out=tmp_path / "out", workers=2)
    assert [bool(job.error) for job in result.jobs] == [False, False, True]
    assert "missing failed: Cannot load --model" in str(result)
    [(path, fit)] = result.fits.items()
    assert (fit.law, json.loads((tmp_path / path).read_text())["law"]) == ("fine-tuning", "fine-tuning")

    started, start = [], Runner._start
    monkeypatch.setattr(Runner, "_start", lambda self, job: started.append(job.name) or start(self, job))
    posttrain.sweep(file, out=tmp_path / "out")
    assert started == ["missing"]
