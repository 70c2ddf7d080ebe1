import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import kl_div
from transformers import AutoTokenizer

import posttrain
from posttrain import Policy, UserError
from posttrain.train.quantize import QuantizeSettings, QuantizeTrainer
from tests import tiny
from tests.exporting.models import WHOLE_GROUPS
from tests.jobs import metrics, outcome


@pytest.fixture
def job(jobs, tiny_model):
    sizes = {"steps": 4, "batch_size": 5, "max_new_tokens": 8, "lr": 3e-3, "schedule": "constant"}
    return jobs.sft("run", teacher=tiny_model("qwen3", vocab_size=300), eval_data=jobs.pairs, **sizes)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("padding", [0, 30])
def test_the_divergence_and_its_gradient_are_torchs(tiny_model, reverse, padding):
    names = tiny_model(), tiny_model("qwen3", vocab_size=tiny.TURN + 1 + padding)
    student, teacher = (Policy.load(each, "none") for each in names)
    student.micro_batch_tokens = 20
    rollouts = student.sample(["One", "Another"], n=2, max_new_tokens=7)
    models = [tiny.plain(each) for each in names]
    ours, theirs = (
        torch.cat([tiny.plain_logits(model, each) for each in rollouts])[:, : tiny.TURN + 1].log_softmax(1)
        for model in models
    )
    expected = kl_div(*((theirs, ours) if reverse else (ours, theirs)), log_target=True, reduction="sum") / 3
    expected.backward()
    for grad in (False, True):
        value = student.divergence(teacher, rollouts, reverse=reverse, divisor=3, grad=grad)
        assert value == pytest.approx(expected.item(), rel=1e-4)
    gradients = (tiny.flat_gradient(each.parameters()) for each in (student, models[0]))
    assert tiny.relative_error(*gradients) < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"text": "teacher", "quant": "w4a8", "calibration_tokens": 200, "batch_size": 20},
        {"text": "given", "quant": "w8a16", "lora_rank": 8, "lora_base": "packed", "lr": 0.01},
    ],
)
def test_the_student_nears_the_teacher_and_resumes_to_the_same_bits(job, jobs, changes):
    job |= changes | {"eval_every": 2}
    result = posttrain.distill(**job)
    assert result.eval_loss < 0.95 * result.eval_loss_before
    assert {"step", "loss", "seconds"} <= tiny.lines_of(job["out"] / "metrics.jsonl")[-1].keys()
    for steps in (2, 4):
        posttrain.distill(**job | {"out": jobs.folder / "resumed", "steps": steps})
    assert outcome(jobs.folder / "resumed") == outcome(job["out"])


def test_another_tokenizer_is_refused_with_the_route_that_works(job, jobs):
    student = shutil.copytree(jobs.model, jobs.folder / "student")
    tokenizer = AutoTokenizer.from_pretrained(student)
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(student)
    with pytest.raises(UserError, match=r"another tokenizer.*posttrain generate.*posttrain sft"):
        posttrain.distill(**job | {"model": student})


def test_a_teacher_gives_rl_a_signal_where_every_reward_is_equal(jobs, tiny_model, caplog):
    job = jobs.rl("run", teacher=tiny_model("qwen3"), teacher_weight=1.0, steps=20, lr=3e-3) | {
        "reward": None
    }
    assert posttrain.rl(**job).mismatch_max == 0
    assert "nothing to learn" not in caplog.text
    gaps = [line["teacher_kl"] for line in metrics(job["out"])]
    assert sum(gaps[-3:]) < 0.9 * sum(gaps[:3])


def test_a_model_has_no_gap_to_itself_at_any_temperature_or_top_k(jobs):
    job = jobs.rl(
        "run", teacher=jobs.model, teacher_quant="none", quant="none", steps=1, top_k=5, temperature=0.7
    )
    posttrain.rl(**job)
    assert metrics(job["out"])[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_quantize_improves_at_each_stage_and_needs_no_data(tiny_model, tmp_path):
    model = tiny_model(**WHOLE_GROUPS, dtype=torch.bfloat16)
    result = posttrain.quantize(
        model=model, out=tmp_path / "run", max_new_tokens=24, calibration_tokens=3000, steps=12
    )
    eight, plain, calibrated, distilled = result.stages
    assert eight.kl < distilled.kl < calibrated.kl < plain.kl
    assert "4 bits, distilled" in str(result)
    assert "raised the KL" not in str(result)


def test_quantize_moves_each_vector_by_its_size_and_undoes_any_harm(jobs, tiny_model):
    before = tiny.plain(tiny_model("qwen2"))
    torch.nn.init.zeros_(before.model.layers[0].self_attn.v_proj.bias)
    job = {"data": jobs.problems, "out": jobs.folder / "run", "max_new_tokens": 4, "steps": 1, "lr": 0.01}
    result = posttrain.quantize(model=before, tokenizer=AutoTokenizer.from_pretrained(jobs.model), **job)
    assert result.undone
    assert "Distillation raised the KL" in str(result)
    torch.testing.assert_close(tiny.plain(result.model).state_dict(), before.state_dict(), rtol=0, atol=0)
    after = load_file(next((job["out"] / "checkpoints").rglob("*.safetensors")))
    assert "weights/model.embed_tokens.weight" not in after
    moved = {
        name: float((after.get(f"weights/{name}", each) - each).abs().max())
        for name, each in before.state_dict().items()
    }
    sizes = {name: float(each.square().mean().sqrt()) for name, each in before.state_dict().items()}
    # AdamW's first step moves a weight by exactly its rate.
    assert moved["model.layers.0.mlp.up_proj.weight"] == pytest.approx(0.01, rel=0.01)
    assert moved["model.layers.0.self_attn.v_proj.bias"] == pytest.approx(0.5, rel=0.01)
    relative = sizes["model.norm.weight"] / sizes["model.layers.0.mlp.up_proj.weight"]
    assert moved["model.norm.weight"] == pytest.approx(0.5 * relative, rel=0.1)


def test_quantize_calibrates_on_general_prompts_too(jobs):
    trainer = QuantizeTrainer(
        QuantizeSettings(model=jobs.model, data=jobs.problems, max_new_tokens=4, dry_run=True)
    )
    trainer.prepare()
    prompts = [each.prompt_ids for each in trainer.calibration_prompts()]
    own = [each.prompt_ids for (each,) in trainer.train.checked]
    assert prompts[: len(own)] == own
    assert len([each for each in prompts if each not in own]) == len(own) // 2 > 0


def test_no_steps_only_calibrates(jobs, tiny_model):
    job = {"model": jobs.model, "data": jobs.problems, "out": jobs.folder / "run", "max_new_tokens": 4}
    result = posttrain.quantize(**job, steps=0)
    assert [each.name for each in result.stages] == ["8 bits", "4 bits, plain rounding", "4 bits, calibrated"]
    assert all(each.accuracy is not None for each in result.stages)
    assert posttrain.quantize(**job, steps=0).stages == result.stages
    for ours, original in zip(
        *(tiny.plain(each).parameters() for each in (result.model, jobs.model)), strict=True
    ):
        assert torch.equal(ours, original)
    assert posttrain.quantize(**job, steps=2).stages[:3] == result.stages


@pytest.mark.parametrize(
    ("answer", "is_graded"), [("Paris", True), ("Sorry, we will send you a new one.", False)]
)
def test_a_written_reply_is_not_taken_for_a_gold_answer(job, jobs, caplog, answer, is_graded):
    rows = jobs.write("rows", [{"question": f"Case {n}", "answer": answer} for n in range(3)])
    result = posttrain.distill(**job | {"data": rows, "eval_data": rows, "steps": 1, "teacher": jobs.model})
    assert (result.eval_accuracy is not None) == is_graded
    assert "next to nothing to learn" in caplog.text


def test_a_quantized_model_is_served_with_no_limit_of_its_calibration(jobs, tiny_model):
    sizes = {"steps": 0, "max_new_tokens": 4, "calibration_tokens": 20, "eval_limit": 1}
    run = posttrain.quantize(
        model=tiny_model(**WHOLE_GROUPS), data=jobs.pairs, out=jobs.folder / "run", **sizes
    )
    posttrain.export(run.out, format="gguf", out=jobs.folder / "small.gguf")
    assert "num_predict -1" in next(jobs.folder.glob("*Modelfile")).read_text()
