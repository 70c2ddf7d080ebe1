import shutil

import pytest
import torch

import posttrain
from posttrain import Policy, UserError
from posttrain.data import Example
from posttrain.kernels import Rounding
from posttrain.kernels.reference import quantize_weights
from posttrain.model import ModelSource
from posttrain.model.calibration import CALIBRATION
from posttrain.model.error_feedback import calibrate, rounding_for
from posttrain.quant import Matrix
from tests import tiny
from tests.exporting.models import WHOLE_GROUPS, assert_holds, packed_values
from tests.jobs import metrics, outcome

FOUR_BITS = {"quant": "w4a8", "calibration_tokens": 300}


def test_error_feedback_keeps_the_outputs_for_new_inputs():
    mixing = tiny.random(12, 100)
    seen, new = (
        tiny.random(2000, 12, seed=n) @ mixing + 0.3 * tiny.random(2000, 100, seed=n) for n in (0, 1)
    )
    weights = tiny.random(40, 100).bfloat16().float()
    rounding = rounding_for(weights, (seen.T @ seen).triu(), len(seen))
    plain, calibrated = (
        tiny.relative_error(new @ quantize_weights(weights, 4, each).T, new @ weights.T)
        for each in (None, rounding)
    )
    assert calibrated < 0.5 * plain


@pytest.mark.parametrize("share", [0.003, 0.02, 0.2])
def test_the_rounded_weights_follow_their_masters_at_nearly_full_speed(share):
    """Only the two outermost of the 16 levels cannot follow, and each in one direction."""
    weights, inputs = tiny.random(2000, 128).bfloat16().float(), tiny.random(500, 128)
    rounding = rounding_for(weights, (inputs.T @ inputs).triu(), len(inputs))
    update = (
        share * rounding.scales.float().expand(-1, -1, 32).flatten(1) * tiny.random(2000, 128, seed=1).sign()
    )
    moved = quantize_weights(weights + update, 4, rounding) - quantize_weights(weights, 4, rounding)
    assert float((moved / update).mean()) == pytest.approx(15 / 16, abs=0.1)


def test_a_huge_first_token_does_not_spoil_the_others(tiny_model, monkeypatch):
    source, texts = ModelSource(tiny_model()), [Example([1], list(range(n, n + 60))) for n in range(2, 20)]
    forward, seen = Matrix.forward, {}

    def with_a_sink(matrix, input, *others):
        seen[matrix.weights[0].parameter.detach().numpy().tobytes()] = input[1:]
        if matrix.observer:
            matrix.observer(0, torch.cat([1e4 * tiny.random(1, matrix.inputs), input]))
        return forward(matrix, input, *others)

    monkeypatch.setattr(Matrix, "forward", with_a_sink)
    name = "model.layers.0.mlp.down_proj.weight"
    rounding = Rounding(*(part[0] for part in calibrate(source, texts).roundings[name]))
    weights = source.load().get_parameter(name).detach()
    inputs = seen[weights.numpy().tobytes()]
    plain, calibrated = (
        tiny.relative_error(inputs @ quantize_weights(weights, 4, each).T, inputs @ weights.T)
        for each in (None, rounding)
    )
    assert calibrated < plain


def divergence(policy, original, rollouts):
    return policy.divergence(Policy.load(original, "none"), rollouts)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_moe"])
def test_a_calibrated_model_is_nearer_the_original(jobs, tiny_model, family):
    model = tiny_model(family, dtype=torch.bfloat16)
    posttrain.sft(**jobs.sft("run", model=model, steps=1, lr=1e-9, quant="w4a16"))
    policy = Policy.load(jobs.folder / "run", "w4a16")
    texts = [Example(*map(policy.tokenizer.hf.encode, (f"Count to {n}\n", "1 " * n))) for n in (25, 31)]
    assert divergence(policy, model, texts) < 0.7 * divergence(Policy.load(model, "w4a16"), model, texts)


@pytest.mark.parametrize(
    "changes", [{}, {"lora_rank": 2, "quant": "w4a16"}, {"lora_rank": 2, "lora_base": "packed"}]
)
def test_a_calibrated_run_is_exact_and_resumes_to_the_same_bits(jobs, changes):
    assert posttrain.rl(**jobs.rl("whole", **FOUR_BITS | changes, steps=3)).mismatch_max == 0
    for steps in (1, 3):
        posttrain.rl(**jobs.rl("resumed", **FOUR_BITS | changes, steps=steps))
    assert outcome(jobs.folder / "resumed") == outcome(jobs.folder / "whole")
    assert all(line["grad_norm"] for line in metrics(jobs.folder / "whole"))


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}])
def test_the_saved_model_and_its_export_keep_the_levels(jobs, tiny_model, changes):
    model = tiny_model(**WHOLE_GROUPS, tie_word_embeddings=False)
    job = jobs.sft("run", model=model, eval_data=jobs.pairs, **FOUR_BITS | changes)
    trained = posttrain.sft(**job)
    again = posttrain.sft(
        **job | {"model": trained.out, "out": jobs.folder / "again", "calibration_tokens": None}
    )
    assert again.eval_loss_before == pytest.approx(trained.eval_loss, rel=1e-6)
    posttrain.export(trained.out, format="hf", weights="dequantized", out=jobs.folder / "out")
    assert_holds(tiny.plain(jobs.folder / "out"), Policy.load(trained.out, "w4a8"))


def test_no_tokens_means_plain_rounding(jobs):
    posttrain.sft(**jobs.sft("run", quant="w4a8", calibration_tokens=0))
    assert not list(jobs.folder.rglob(CALIBRATION))
    name = "model.layers.0.mlp.up_proj.weight"
    master = tiny.plain(jobs.folder / "run/model").get_parameter(name).detach()
    assert torch.equal(
        packed_values(Policy.load(jobs.folder / "run", "w4a8"))[name][0], quantize_weights(master, 4)
    )


def test_a_lost_or_foreign_calibration_is_refused(jobs, tiny_model):
    job = jobs.sft("run", **FOUR_BITS)
    posttrain.sft(**job)
    other = shutil.copytree(tiny_model(intermediate_size=40), jobs.folder / "other")
    shutil.move(job["out"] / CALIBRATION, other)
    with pytest.raises(UserError, match="is missing, so the run cannot go on"):
        posttrain.sft(**job | {"steps": 4})
    with pytest.raises(UserError, match=f"{CALIBRATION} does not fit"):
        Policy.load(other, "w4a8")
    (other / CALIBRATION).write_bytes(b"cut short")
    with pytest.raises(UserError, match="other"):
        Policy.load(other, "w4a8")


@pytest.mark.parametrize("base", ["merged", "packed"])
def test_training_goes_on_from_the_same_policy(jobs, base):
    held_out = {"eval_data": jobs.pairs, "lora_rank": 2}
    first = posttrain.sft(**jobs.sft("first", **FOUR_BITS | held_out, lora_base=base))
    second = posttrain.sft(**jobs.sft("second", model=first.out, **held_out))
    assert second.eval_loss_before == pytest.approx(first.eval_loss, rel=1e-6)
    assert posttrain.sft(**jobs.sft("second", model=first.out, steps=4, **held_out)).steps == 4
