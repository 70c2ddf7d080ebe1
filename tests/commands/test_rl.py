import json
import os
import signal
import subprocess
import sys
import tomllib
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import posttrain
from posttrain import UserError
from posttrain.cli import main
from posttrain.model import ModelSource, ops
from posttrain.quant import CPU_SCHEMES
from posttrain.train import rl
from posttrain.train.objectives import OBJECTIVES
from posttrain.train.optimizer import Optimizer
from posttrain.train.rl import RLTrainer
from tests import tiny


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def timeless(metrics):
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in metrics]


@pytest.mark.parametrize(
    "changes",
    [
        *({"quant": quant} for quant in CPU_SCHEMES),
        # DAPO's length penalty would pull against this reward.
        *({"objective": each, "updates_per_rollout": 2, "length_penalty": 0} for each in OBJECTIVES),
        {"lora_rank": 8, "lr": 1e-2},
        {"top_p": 0.9, "top_k": 50},
        {"optimizer": "muon", "lr": 1e-2},
        {"backward": "integer"},
        {"kl": 0.01, "keep_activations": False, "micro_batch_tokens": 20},
        {"family": "qwen3_moe", "quant": "w4a8"},
    ],
    ids=str,
)
def test_it_learns_with_no_mismatch(train, tiny_model, changes):
    changes = dict(changes)
    metrics = train(
        **{
            "steps": 20,
            "prompts_per_step": 8,
            "lr": 3e-3,
            "model": tiny_model(changes.pop("family", "llama")),
        }
        | changes
    )
    assert all(line["mismatch_max"] == 0 and line["mismatch_tokens"] > 0 for line in metrics)
    assert (
        fmean(line["reward"] for line in metrics[-3:]) > fmean(line["reward"] for line in metrics[:3]) + 0.12
    )


def test_the_gradient_is_grpos_on_plain_transformers(train, job, reward, monkeypatch):
    seen, draw = {}, rl.draw_samples
    monkeypatch.setattr(rl, "draw_samples", lambda *given: seen.setdefault("samples", draw(*given)))
    monkeypatch.setattr(
        Optimizer,
        "step",
        lambda self, lr: seen.update(gradient=tiny.flat_gradient(self.parameters.values())) or 1.0,
    )
    [line] = train(steps=1, quant="none", reward=reward("even_rows"), shuffle=False, micro_batch_tokens=20)

    plain, rewards = (
        tiny.plain(job["model"]),
        torch.tensor([each.reward for each in seen["samples"]]).view(3, 4),
    )
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    means = torch.stack([tiny.plain_logprobs(plain, each.rollout).mean() for each in seen["samples"]])
    (-(advantages.flatten() * means).mean()).backward()
    assert tiny.relative_error(seen["gradient"], tiny.flat_gradient(plain.parameters())) < 1e-4
    assert line["trained_tokens"] == sum(len(each.rollout.token_ids) for each in seen["samples"][4:8])


def test_the_run_folder(job, problems, tiny_model):
    result = posttrain.rl(
        **job | {"steps": 4, "eval_data": problems, "eval_every": 3, "model": tiny_model(chat=True)}
    )
    metrics, drawn = lines(job["out"] / "metrics.jsonl"), lines(job["out"] / "samples.jsonl")
    assert [line["step"] for line in metrics if "eval_accuracy" in line] == [0, 3, 4]
    assert [(line["prompts_seen"], line["unique_prompts_seen"]) for line in metrics] == [
        (0, 0),
        (3, 3),
        (6, 6),
        (9, 9),
        (12, 10),
    ]
    promised = "reward completion_tokens mismatch_max mismatch_tokens mismatch_kl seconds"
    promised += " rollout_seconds update_seconds params tokens_seen flops"
    assert set(promised.split()) <= set(metrics[-1])
    assert len(drawn) == result.responses == 48 and {
        "step",
        "prompt",
        "response",
        "reward",
        "finish_reason",
        "error_spans",
    } <= set(drawn[0])
    assert result.cut_off == sum(each["finish_reason"] == "length" for each in drawn)
    assert metrics[1]["reward"] == pytest.approx(fmean(each["reward"] for each in drawn[:12]))
    assert metrics[1]["params"] == tiny.plain(result.model).num_parameters()
    assert "paired interval" in str(result)
    assert len({each.stat().st_mode for each in (job["out"] / "model").iterdir()}) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lora_rank": 2, "kl": 0.1},
        {"optimizer": "muon", "updates_per_rollout": 3, "align": "off"},
        {"backward": "integer"},
    ],
    ids=str,
)
def test_an_interrupted_run_resumes_to_the_same_bits(train, job, problems, tmp_path, monkeypatch, changes):
    changes = changes | {"eval_data": problems, "steps": 4}
    unbroken = train(**changes, out=tmp_path / "unbroken")
    step = RLTrainer.step

    def interrupted(self):
        if self.steps_done == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return step(self)

    monkeypatch.setattr(RLTrainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt, match="Saved step 2"):
        train(**changes)
    assert timeless(train(**changes)) == timeless(unbroken)
    for name in ("samples.jsonl", next((job["out"] / "model").glob("*.safetensors")).relative_to(job["out"])):
        assert (job["out"] / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_problems_that_teach_nothing_rest_for_longer_and_longer(train, job, reward, tmp_path):
    # The five problems with an odd answer always get equal rewards. They are drawn in epochs 0, 2, 5 and 8.
    resting = {"reward": reward("even_rows"), "rest_epochs": 2, "prompts_per_step": 5, "shuffle": False}
    unbroken = train(**resting, steps=13, out=tmp_path / "unbroken")
    drawn = [int(each["answer"]) for each in lines(tmp_path / "unbroken" / "samples.jsonl")[::4]]
    assert drawn == [n for epoch in range(9) for n in range(1, 11) if epoch in (0, 2, 5, 8) or n % 2 == 0]
    assert [line["resting"] for line in unbroken[:3]] == [0.3, 0.5, 0]
    assert (unbroken[-1]["samples_seen"], unbroken[-1]["unique_prompts_seen"]) == (4 * len(drawn), 10)
    train(**resting, steps=5)
    assert timeless(train(**resting, steps=13)) == timeless(unbroken)
    assert "leaves out the problems that were resting" in str(posttrain.rl(**job | resting | {"steps": 13}))


def test_the_config_reruns_the_job_and_more_steps_continue_it(train, job, tmp_path):
    first = train(stop="\\n")
    config = job["out"] / "config.toml"
    assert tomllib.loads(config.read_text())["stop"] == ["\n"]
    posttrain.rl(config=config, out=tmp_path / "again", steps=3)
    continued = train(stop="\\n", steps=3)
    assert continued[:2] == first and timeless(continued) == timeless(
        lines(tmp_path / "again" / "metrics.jsonl")
    )
    assert train(stop="\\n", steps=3) == continued
    with pytest.raises(UserError, match="already at step 3"):
        train(stop="\\n")
    with pytest.raises(UserError, match=r"--lr was 0\.001 and is now 0\.5"):
        train(stop="\\n", lr=0.5)
    job["data"].write_text(job["data"].read_text().replace("9 +", "8 +"))
    with pytest.raises(UserError, match="fingerprint of --data"):
        train(stop="\\n", steps=4)


@pytest.mark.parametrize("updates", [1, 2])
def test_unaligned_runs_measure_and_correct_the_mismatch(train, tmp_path, updates):
    settings = {"quant": "w4a16", "align": "off", "objective": "grpo", "updates_per_rollout": updates}
    corrected, plain = train(**settings)[0], train(**settings, correction="none", out=tmp_path / "plain")[0]
    assert corrected["mismatch_max"] == plain["mismatch_max"] > 0.1
    assert corrected["mismatch_tokens"] == corrected["trained_tokens"]
    assert corrected["correction_min"] < plain["correction_min"] == 1 < corrected["correction_max"] <= 2
    assert corrected["grad_norm"] != plain["grad_norm"]


@pytest.mark.parametrize(
    ("inexact_from", "warning"), [(1, "failed the self-check"), (16, "though the model passed")]
)
def test_an_inexact_model_trains_with_a_correction_and_says_so(
    train, monkeypatch, caplog, tiny_model, inexact_from, warning
):
    activate = ops.activate

    def batch_dependent(kind, rows):
        return activate(kind, rows) * (1 + 1e-3 * len(rows) * (len(rows) >= inexact_from))

    monkeypatch.setattr(ops, "activate", batch_dependent)
    last = train(model=tiny_model("gpt2"))[-1]
    assert warning in caplog.text
    assert last["mismatch_max"] > 0 and last["correction_min"] < last["correction_max"]


def test_the_published_band_masks_more_than_the_scaled_one(train, tmp_path):
    settings = {"quant": "w8a8", "updates_per_rollout": 3, "lr": 1e-5, "steps": 1}
    [scaled], [published] = (
        train(**settings, objective="tbpo"),
        train(**settings, objective="tbpo", band="published", out=tmp_path / "published"),
    )
    assert scaled["band_noise"] > 0 and scaled["updates"] == 3
    assert (
        scaled["masked_low"] + scaled["masked_high"]
        < 0.1
        < 0.3
        < published["masked_low"] + published["masked_high"]
    )


def test_equal_rewards_cost_no_update_and_are_explained(train, job, reward, caplog):
    assert [
        (line["trained_tokens"], line["updates"], line["mismatch_max"])
        for line in train(reward=reward("constant"))
    ] == [(0, 0, 0)] * 2
    assert "all rewards were equal (always 0.9)" in caplog.text
    before, after = (
        load_file(f"{folder}/model.safetensors") for folder in (job["model"], job["out"] / "model")
    )
    assert all(before[name].equal(after[name]) for name in before)


def test_dapo_redraws_equal_groups(train, reward):
    [line] = train(objective="dapo", reward=reward("even_rows"), shuffle=False, steps=1)
    assert (line["prompts_seen"], line["equal_groups"]) == (6, 0.5)  # rows 0-2, then 3 and 4, then 5


def test_cut_off_responses_train_unless_masked(train, tmp_path):
    assert train(ignore_eos=True)[0]["trained_tokens"] > 0
    assert train(ignore_eos=True, mask_cut_off=True, out=tmp_path / "masked")[0]["trained_tokens"] == 0


def test_failed_rewards_are_counted_and_leave_the_weights_finite(train, job, reward, caplog):
    assert [line["reward_failures"] for line in train(reward=reward("flaky"))] == [6, 6]
    assert "6 of 12 responses got no reward" in caplog.text
    assert all(each.isfinite().all() for each in load_file(job["out"] / "model/model.safetensors").values())


def test_a_reward_that_never_works_stops_the_run(train, reward):
    with pytest.raises(UserError, match=r"gave no number for any .*KeyError"):
        train(reward=reward("broken"))


def test_a_dry_run_with_no_signal_still_times_the_backward_pass(job, reward):
    result = posttrain.rl(**job | {"dry_run": True, "reward": reward("constant")})
    assert result.groups_with_signal == 0 and result.longest_seconds > result.expected_seconds


def test_a_run_that_learned_nothing_says_so(job, reward):
    summary = str(posttrain.rl(**job | {"reward": reward("constant"), "lora_rank": 0}))
    assert "at w8a16 its weights are unchanged" in summary
    assert posttrain.rl(**job | {"reward": reward("constant")}).updates == 0  # rank 0 was no LoRA


@pytest.mark.parametrize("quant", ["none", "w4a8"])
def test_weights_are_called_unchanged_only_as_far_as_they_are(job, reward, tiny_model, quant):
    model = tiny_model(dtype=torch.bfloat16)
    job |= {"reward": reward("constant"), "model": model, "quant": quant, "steps": 1}
    result = posttrain.rl(**job, calibration_tokens=0)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (model, result.model))
    same = all(before[name].float().equal(after[name]) for name in before)
    assert same == ("so its weights are unchanged" in str(result)) == (quant == "none")
    assert all(torch.allclose(before[name].float(), after[name], rtol=2**-7, atol=0) for name in before)


@pytest.mark.parametrize("command", ["rl", "eval"])
def test_a_fault_in_the_data_does_not_wait_for_torch(command):
    arguments = [command, "--model", "m", "--data", "absent.csv", *["--dry-run"] * (command == "rl")]
    script = f"import sys, posttrain.cli; print(posttrain.cli.main({arguments}), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2 False\n"


def test_warm_up_never_starts_at_zero(train):
    assert [line["lr"] for line in train(warmup_steps=2, steps=3)] == [5e-4, 1e-3, 1e-3]


def test_error_tokens_get_their_share_of_the_gradient(train, job):
    [line] = train(steps=1, temperature=50, max_new_tokens=12, ignore_eos=True)  # uniform noise: all garbled
    assert line["error_token_rate"] == line["error_gradient_share"] == 1
    assert lines(job["out"] / "samples.jsonl")[0]["error_spans"] == [
        {"kind": "garbled", "start": 0, "end": 12}
    ]


def test_a_dry_run_reports_and_writes_nothing(job):
    result = posttrain.rl(**job | {"dry_run": True, "steps": 50, "ignore_eos": True})
    assert not job["out"].exists()
    assert (result.cut_off, result.groups_with_signal, len(result.samples)) == (1, 1, 3)
    assert result.expected_seconds == pytest.approx(50 * result.seconds_per_step)
    assert "Raise --max-new-tokens" in str(result)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--model", "./absent"], "there is no folder ./absent"),
        (["--column", "answer=gold"], "'gold'"),
        (["--group-size", "1"], "--group-size must be 2 or more"),
        (["--max-new-tokens", "250"], "line 1: The prompt is too long"),
        (["--max-prompt-tokens", "2"], "no usable rows: a prompt over --max-prompt-tokens"),
        (["--template", "chat"], "Use --template plain"),
        (["--memory-gb", "0.1"], "Try --lora-rank 16"),
        (["--eval-every", "2"], "need --eval-data"),
        (["--reward", "absent.py:f"], "Cannot read the reward file"),
    ],
)
def test_faults_are_found_before_weights_load(job, monkeypatch, capsys, flags, message):
    monkeypatch.setattr(ModelSource, "load", None)
    given = [
        "--model",
        job["model"],
        "--data",
        str(job["data"]),
        "--out",
        str(job["out"]),
        "--max-new-tokens",
        "8",
    ]
    assert main(["rl", *given, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not job["out"].exists()


@pytest.mark.parametrize(
    ("size", "changes", "expected"),
    [
        (0.2, {}, (2e-5, "sampled")),
        (0.02, {"quant": "none"}, (2e-6, "integer")),
        (0.2, {"lora_rank": 2, "align": "off"}, (3e-5, "integer")),
    ],
    ids=str,
)
def test_the_default_rate_follows_the_size_of_the_weights(train, job, tiny_model, size, changes, expected):
    train(model=tiny_model(initializer_range=size), lr=None, steps=1, **changes)
    chosen = tomllib.loads((job["out"] / "config.toml").read_text())
    assert (chosen["lr"], chosen["backward"]) == expected


def test_a_resumed_run_keeps_its_own_rate_and_backward_pass(train, job):
    train(lr=3e-6, backward="integer", steps=1)
    assert train(lr=None, steps=2)[-1]["lr"] == 3e-6
    assert tomllib.loads((job["out"] / "config.toml").read_text())["backward"] == "integer"
