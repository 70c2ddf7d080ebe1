import itertools

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

import posttrain
from posttrain.selection.spectra import effective_rank, nuclear_norm, singular_values
from tests import tiny

# Shorter and longer than the tiny models' width of 72.
ROWS = [
    {"instruction": "Add them", "input": "2, 3", "output": "They make five"},
    {"instruction": "Go on", "input": "", "output": " ".join(str(n * n) for n in range(45))},
]


def gradients(folder, row):
    """By layer and projection, from autograd."""
    model, encode = tiny.plain(folder), AutoTokenizer.from_pretrained(folder).encode
    prompt = "".join(f"{row[name]}\n" for name in ("instruction", "input") if row[name])
    (loss := tiny.plain_loss(model, encode(prompt), encode(row["output"]))).backward()
    found = {}
    for number, layer in enumerate(getattr(model.base_model, "h", None) or model.base_model.layers):
        if hasattr(layer, "attn"):
            parts = [*layer.attn.c_attn.weight.grad.T.chunk(3), layer.attn.c_proj.weight.grad.T]
        elif hasattr(layer, "attention"):
            by_head = layer.attention.query_key_value.weight.grad.view(4, 3, 18, 72)
            parts = [*(by_head[:, at].flatten(0, 1) for at in range(3)), layer.attention.dense.weight.grad]
        elif hasattr(layer.self_attn, "qkv_proj"):
            parts = [
                *layer.self_attn.qkv_proj.weight.grad.split([72, 36, 36]),
                layer.self_attn.o_proj.weight.grad,
            ]
        else:
            parts = [getattr(layer.self_attn, f"{kind}_proj").weight.grad for kind in "qkvo"]
        found |= {(number, kind): part for kind, part in zip("qkvo", parts, strict=True)}
    return loss.item(), found, model


def measures(gradient):
    values = torch.linalg.svdvals(gradient.double())
    shares = values[values > 0] / values.sum()
    return [values.sum().item(), (-(shares * shares.log()).sum()).exp().item()]


def layers_of(folder):
    return {
        (each["row"], each["layer"], each["projection"]): each
        for each in pq.read_table(folder / "layers.parquet").to_pylist()
    }


def pair(line, suffix=""):
    return [line["nuclear_norm" + suffix], line["effective_rank" + suffix]]


def test_the_worked_example():
    [values] = singular_values([torch.tensor([[3.0, 0], [0, 1]])], torch.eye(2, 5))
    assert (nuclear_norm(values), effective_rank(values)) == pytest.approx((4, 1.7548), abs=1e-4)
    assert effective_rank(torch.zeros(3)) == 0


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "phi3", "gpt_neox", "granitemoe"])
def test_spectra_are_those_of_autograd_and_a_full_svd(tiny_model, jsonl, tmp_path, family):
    posttrain.score(model=tiny_model(family), data=jsonl(ROWS), out=tmp_path / "out")
    layers = layers_of(tmp_path / "out")
    assert len(layers) == 2 * 2 * 4
    for row, line in zip(ROWS, tiny.lines_of(tmp_path / "out/scores.jsonl"), strict=True):
        loss, found, _ = gradients(tiny_model(family), row)
        expected = {key: measures(gradient) for key, gradient in found.items()}
        assert (line["loss"], line["response_tokens"]) == (pytest.approx(loss, rel=1e-5), len(row["output"]))
        assert pair(line) == pytest.approx(torch.tensor([*expected.values()]).mean(0).tolist(), rel=1e-4)
        for key, values in expected.items():
            assert pair(layers[line["row"], *key]) == pytest.approx(values, rel=1e-3)


def test_mlp_spectra_and_similarities(tiny_model, jsonl, tmp_path):
    posttrain.score(
        model=tiny_model(), data=jsonl(ROWS[:1]), out=tmp_path / "out", mlp=True, similarities=True
    )
    layers, (_, found, model) = layers_of(tmp_path / "out"), gradients(tiny_model(), ROWS[0])

    def cosine(one, other):
        return pytest.approx(
            torch.cosine_similarity(found[one].flatten(), found[other].flatten(), 0).item(), abs=1e-5
        )

    for layer, kind in itertools.product((0, 1), ("gate", "up", "down")):
        gradient = getattr(model.model.layers[layer].mlp, f"{kind}_proj").weight.grad
        assert pair(layers[0, layer, kind]) == pytest.approx(measures(gradient), rel=1e-3)
    assert layers[0, 1, "q"]["cosine_within"] == cosine((1, "q"), (1, "o"))
    assert layers[0, 0, "v"]["cosine_within"] == cosine((0, "k"), (0, "v"))
    assert layers[0, 0, "k"]["cosine_next"] == cosine((0, "k"), (1, "k"))
    assert layers[0, 1, "k"]["cosine_next"] is None
    [line] = tiny.lines_of(tmp_path / "out/scores.jsonl")
    assert line["nuclear_norm"] == pytest.approx(
        sum(measures(each)[0] for each in found.values()) / 8, rel=1e-4
    )


def test_the_mlp_of_experts_is_their_mean(tiny_model, jsonl, tmp_path):
    posttrain.score(model=tiny_model("mixtral"), data=jsonl(ROWS[1:]), out=tmp_path / "out", mlp=True)
    experts = gradients(tiny_model("mixtral"), ROWS[1])[2].model.layers[0].mlp.experts
    expected = torch.tensor([measures(each) for each in experts.down_proj.grad if each.any()]).mean(0)
    assert pair(layers_of(tmp_path / "out")[0, 0, "down"]) == pytest.approx(expected.tolist(), rel=1e-3)


def test_the_window_is_the_gradient_of_the_first_response_tokens(tiny_model, jsonl, tmp_path):
    """In the last layer's o, a token's share of the gradient comes from its own loss alone."""
    posttrain.score(model=tiny_model(), data=jsonl(ROWS), out=tmp_path / "out", window=20)
    _, found, _ = gradients(tiny_model(), ROWS[1] | {"output": ROWS[1]["output"][:20]})
    assert pair(layers_of(tmp_path / "out")[1, 1, "o"], "_window") == pytest.approx(
        measures(found[1, "o"]), rel=1e-3
    )
    assert tiny.lines_of(tmp_path / "out/scores.jsonl")[0].get("effective_rank_window") is None  # too short


def test_a_row_scores_the_same_among_others(tiny_model, jsonl, tmp_path):
    posttrain.score(model=tiny_model(), data=jsonl(ROWS[::-1]), out=tmp_path / "together")
    posttrain.score(model=tiny_model(), data=jsonl(ROWS[:1], "one.jsonl"), out=tmp_path / "alone")
    together, alone = (tiny.lines_of(tmp_path / name / "scores.jsonl")[-1] for name in ("together", "alone"))
    assert together | {"row": 0} == alone
