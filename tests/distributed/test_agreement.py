"""Several processes do what one does. Many jobs share a launch."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import posttrain
from posttrain.cli import main
from tests import tiny
from tests.forks import arguments, forks_in
from tests.jobs import Jobs, metrics, weights

# Adam magnifies the rounding of bf16 moments and integer gradients, which would hide a small fault.
PRECISE = {"rl": {"optimizer_state": "fp32", "backward": "fp32"}, "sft": {"optimizer_state": "fp32"}}
USUAL = {
    "rl": {"micro_batch_tokens": 30},
    "rl where one process has nothing to learn": {"reward": "first_row_only", "steps": 1},
    "sft": {"micro_batch_tokens": 40},
}
UNUSUAL = {
    "rl on integer gradients": {"backward": "integer", "optimizer_state": "bf16", "steps": 1},
    "rl where one process has no prompt": {"prompts_per_step": 1},
    "rl where one process gets no reward": {"reward": "odd_rows_fail", "prompts_per_step": 2, "steps": 1},
    "rl unaligned": {"align": "off", "updates_per_rollout": 2, "steps": 1},
    "rl with adapters": {"lora_rank": 2, "kl": 0.1, "family": "qwen2"},
    "rl on experts": {"family": "qwen3_moe", "quant": "w4a8", "objective": "dapo", "steps": 1},
    "sft where one process has no row": {"batch_size": 1, "optimizer": "muon"},
    "sft where one process has no image": {"sees": True, "vision_lr": 1e-3, "steps": 1},
    "sft with a new tower": {"sees": True, "joined": True, "steps": 1},
    "sft on integer gradients": {
        "quant": "w8a16",
        "family": "gpt2",
        "gradient_checkpointing": True,
        "steps": 1,
    },
}
COMPARED = {"grad_norm", "loss", "reward", "trained_tokens", "tokens_seen", "eval_loss", "eval_reward"}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, tiny_model):
    return Jobs(tmp_path_factory.mktemp("agreement"), tiny_model(dtype=torch.bfloat16))


@pytest.fixture(scope="module")
def training(jobs, tiny_model, tiny_vlm, tiny_tower):
    """A job's command and settings, by its name and how it is run."""
    Image.radial_gradient("L").save(jobs.folder / "disc.png")
    rows = [{"images": images, "question": "A disc?", "answer": "perhaps"} for images in (["disc.png"], [])]
    pictures = jobs.write("pictures", rows)

    def job(name, how):
        command = name.split()[0]
        changes = PRECISE[command] | (USUAL | UNUSUAL)[name] | {"shard": how == "sharded"}
        if family := changes.pop("family", None):
            changes["model"] = tiny_model(family, dtype=torch.bfloat16)
        if changes.pop("sees", False):
            changes |= {"model": tiny_vlm, "data": pictures}
        if changes.pop("joined", False):
            changes |= {"model": jobs.model, "vision_tower": tiny_tower}
        if name == command:
            changes["eval_data"] = jobs.problems if command == "rl" else jobs.pairs
        return command, getattr(jobs, command)(f"{name}, {how}", **changes)

    return job


def run_on_two(jobs, commands, command_line=None):
    def work():
        for command, settings in commands:
            getattr(posttrain, command)(**settings)
        return command_line and main(command_line)

    with forks_in(jobs.folder) as forks:
        return forks.finish(work)


@pytest.fixture(scope="module")
def usual(jobs, training):
    trained = [training(name, how) for name in USUAL for how in ("whole", "sharded")]
    evaluation = arguments("eval", **jobs.eval("answered by two"), json=True)
    return run_on_two(jobs, [*trained, ("score", jobs.score("scored by two"))], evaluation)


@pytest.fixture(scope="module")
def unusual(jobs, training):
    posttrain.rl(**jobs.rl("begun alone", steps=1, **PRECISE["rl"]))
    shutil.copytree(jobs.folder / "begun alone", jobs.folder / "continued by two")
    commands = [
        *(training(name, how) for name in UNUSUAL for how in ("whole", "sharded")),
        ("rl", jobs.rl("continued by two", shard=True, **PRECISE["rl"])),
        ("rl", jobs.rl("begun by two", steps=1, shard=True, **PRECISE["rl"])),
        ("rl", jobs.rl("band", objective="tbpo", updates_per_rollout=2, shard=True)),
        ("rl", jobs.rl("tried", reward="first_row_only", dry_run=True, shard=True)),
    ]
    run_on_two(jobs, commands)


def changes_in(run, model):
    start, end = load_file(f"{model}/model.safetensors"), weights(run)
    return torch.cat([(end[name] - start.get(name, 0)).flatten() for name in sorted(end)])


def first_samples(run):
    return [line for line in tiny.lines_of(run / "samples.jsonl") if line["step"] == 1]


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=pytest.mark.slow) for name in UNUSUAL)])
def test_two_processes_train_as_one_does(request, training, name):
    request.getfixturevalue("usual" if name in USUAL else "unusual")
    command, alone = training(name, "alone")
    getattr(posttrain, command)(**alone)
    for how in ("whole", "sharded"):
        out = training(name, how)[1]["out"]
        assert first_samples(out) == first_samples(alone["out"])
        error = tiny.relative_error(*(changes_in(each, alone["model"]) for each in (out, alone["out"])))
        assert error < (5e-2 if "integer" in name else 1e-3)
        for line, expected in zip(metrics(out), metrics(alone["out"]), strict=True):
            for key in COMPARED & expected.keys():
                assert line[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6), key
            if "mismatch_max" in line and "align" not in alone:
                assert line["mismatch_max"] == 0 and line["mismatch_tokens"] > 0


def test_two_processes_give_the_scores_of_one(usual, jobs):
    posttrain.score(**jobs.score("scored alone"))
    alone, shared = (
        tiny.lines_of(jobs.folder / out / "scores.jsonl") for out in ("scored alone", "scored by two")
    )
    assert len(shared) == 21
    for line, expected in zip(shared, alone, strict=True):  # the thread count may differ
        assert line == {
            name: pytest.approx(value, rel=1e-3, abs=1e-3) if isinstance(value, float) else value
            for name, value in expected.items()
        }


def test_two_processes_give_the_responses_of_one_and_only_the_leader_speaks(usual, jobs):
    alone, (rank_zero, other) = posttrain.eval(**jobs.eval("answered alone")), usual
    assert (jobs.folder / "answered by two").read_bytes() == (jobs.folder / "answered alone").read_bytes()
    assert json.loads(rank_zero.out)["reward"] == alone.reward
    assert "Loading" in rank_zero.err and other.out == other.err == ""


@pytest.mark.slow
def test_a_checkpoint_resumes_on_another_number_of_processes(unusual, jobs):
    for out in ("begun alone", "begun by two"):
        posttrain.rl(**jobs.rl(out, **PRECISE["rl"]))
    expected = changes_in(jobs.folder / "begun alone", jobs.model)
    for out in ("begun by two", "continued by two"):
        assert [line["step"] for line in metrics(jobs.folder / out)] == [1, 2]
        assert tiny.relative_error(changes_in(jobs.folder / out, jobs.model), expected) < 1e-3


@pytest.mark.slow
def test_shards_are_disturbed_together_and_put_back(unusual, jobs):
    assert all(line["band_noise"] > 0 and line["mismatch_max"] == 0 for line in metrics(jobs.folder / "band"))
