"""The Triton kernels against the reference, and against themselves in other batches."""

from functools import partial

import pytest
import torch

from posttrain.kernels import FP8, AdamWStep, Attention, DeltaRule, Norm, round_up
from posttrain.kernels.reference import ReferenceBackend
from posttrain.model import PackedBatch
from posttrain.sampler import Rollout
from tests import recurrences
from tests.tiny import packed, random, relative_error

pytestmark = pytest.mark.slow

REFERENCE = ReferenceBackend()
BITS = [(8, 16), (4, 16), (8, 8), (4, 8), (FP8, 8), (32, 32)]
HALF_PRECISION = 8e-3


@pytest.fixture
def check(triton_backend):
    def compare(run, *inputs, tolerance=1e-5):
        """`run(backend, *inputs)` gives a tensor or several. Returns Triton's."""
        ours = run(triton_backend, *(each.to(triton_backend.device, copy=True) for each in inputs))
        theirs = run(REFERENCE, *(each.clone() for each in inputs))
        for actual, wanted in zip(
            *(e if isinstance(e, tuple) else (e,) for e in (ours, theirs)), strict=True
        ):
            assert actual.shape == wanted.shape
            assert torch.equal(actual.cpu(), wanted) or relative_error(actual.cpu(), wanted) <= tolerance
        return ours

    return compare


@pytest.fixture(params=BITS, ids=str)
def bits(request, triton_backend):
    if request.param[0] == FP8 and not triton_backend.has_fp8:
        pytest.skip("this card has no FP8")
    return request.param


def tolerance_of(bits):
    return HALF_PRECISION if bits[1] == 16 else 1e-3 if bits[0] == FP8 else 1e-5


def test_weights_are_those_of_the_cpu(check, bits):
    weights = random(2, 50, 150) * torch.logspace(-4, 1, 150)
    weights[1, 3] = 0
    check(lambda backend, weights: backend.unpack(packed(backend, weights, bits[0]), 1), weights, tolerance=0)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(5, 70, 130), (260, 20, 760), pytest.param(1500, 2048, 6144, marks=pytest.mark.card)],
)
def test_linear_is_the_same_in_any_batch(check, bits, rows, outputs, inputs):
    def run(backend, weights, x, bias, residual):
        matrix = packed(backend, weights, bits[0], rows_at_once=max(7, outputs // 3))
        whole = backend.linear(x, matrix, bits[1], None, bias, residual)
        for span in (slice(-1, None), slice(1, 40)) if backend is not REFERENCE else ():
            assert torch.equal(
                backend.linear(x[span], matrix, bits[1], None, bias, residual[span]), whole[span]
            )
        return whole

    tensors = random(1, outputs, inputs), random(rows, inputs), random(outputs), random(rows, outputs)
    check(run, *tensors, tolerance=tolerance_of(bits))


def test_a_nan_reaches_its_own_row_only(triton_backend, bits):
    x, weights = (each.to(triton_backend.device) for each in (random(3, 40), random(1, 5, 40)))
    x[1, 37] = torch.nan
    result = triton_backend.linear(x, packed(triton_backend, weights, bits[0]), bits[1])
    assert result.isnan().tolist() == [[False] * 5, [True] * 5, [False] * 5]


@pytest.mark.parametrize("counts", [[0, 70, 0, 3, 1], [1, 0, 1]], ids=str)
def test_experts(check, bits, counts):
    check(
        lambda backend, weights, x, ends: backend.linear(
            x, packed(backend, weights, bits[0], 20), bits[1], ends
        ),
        random(len(counts), 20, 40),
        random(sum(counts), 40),
        torch.tensor(counts).cumsum(0),
        tolerance=tolerance_of(bits),
    )


def test_linear_backward(check, bits):
    def run(backend, weights, x, gradient, total):
        backend.add_weight_gradient(gradient, x, total)
        return backend.input_gradient(gradient, packed(backend, weights, bits[0], 30), 0), total

    check(run, random(1, 30, 50), random(9, 50), random(9, 30), random(30, 50), tolerance=HALF_PRECISION)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "window", "soft_cap", "longest"),
    [
        (3, 1, 18, 0, 0.0, 62),
        (2, 2, 16, 7, 2.0, 62),
        (1, 1, 16, 100, 0.0, 260),
        pytest.param(16, 8, 128, 0, 0.0, 2400, marks=pytest.mark.card),
        pytest.param(4, 1, 256, 700, 0.0, 2400, marks=pytest.mark.card),
    ],
)
def test_attention(check, monkeypatch, heads, kv_heads, width, window, soft_cap, longest, dtype):
    monkeypatch.setattr("posttrain.kernels.gpu.attention._BUSY_PROGRAMS", 4)
    monkeypatch.setattr("posttrain.kernels.gpu.attention._FEW_PROGRAMS", 4 * kv_heads)
    families = [(70, [1, 9, longest]), (3, [5])]
    batch = PackedBatch(
        [
            Rollout([0] * prompt, [0] * own, [], "", "stop", 1, 0)
            for prompt, lengths in families
            for own in lengths
        ]
    )
    rows, shape = len(batch.tokens), Attention(width, window, width**-0.5, soft_cap)
    inputs = (
        *(random(rows, n * width, seed=i) for i, n in enumerate((heads, kv_heads, kv_heads))),
        batch.slot_mapping,
    )
    tolerance = HALF_PRECISION if dtype == torch.float16 else 1e-5

    def forward(backend, cache, *inputs):
        bulk = backend.attend(*inputs, shape, cache)
        for alone in ([0], [63], [rows - 9], [75, rows - 1, 64, 64]) if backend is not REFERENCE else ():
            assert torch.equal(backend.attend(*(each[alone] for each in inputs), shape, cache), bulk[alone])
        table = torch.arange(batch.slots // 16, dtype=torch.int32).flip(0).to(cache.device)
        assert torch.equal(backend.attend(*inputs, shape, torch.full_like(cache, torch.nan), table), bulk)
        return bulk

    def backward(backend, gradient, *inputs):
        return backend.attend_backward(*inputs, shape, gradient, low_precision=dtype == torch.float16)

    cache = torch.full((2, kv_heads, batch.slots, round_up(width)), torch.nan, dtype=dtype)
    check(forward, cache, *inputs, tolerance=tolerance)
    check(backward, random(rows, heads * width, seed=4), *inputs, tolerance=tolerance)


@pytest.mark.parametrize(
    "rule", [*recurrences.RULES, pytest.param(DeltaRule(16, 128, 128), marks=pytest.mark.card)], ids=str
)
def test_recurrences(check, rule):
    check(partial(recurrences.forward_and_backward, rule), *recurrences.case(rule))


@pytest.mark.parametrize(("rows", "width", "centred"), [(40, 70, True), (3, 2048, False)])
def test_norms(check, triton_backend, rows, width, centred):
    x, weight, norm = random(rows, width) + 2, random(width), Norm(1e-5, centred)

    def forward(backend, x, weight):
        return backend.normalize(x, weight, weight.flip(0) if centred else None, norm)

    whole = check(forward, x, weight)
    assert torch.equal(forward(triton_backend, x.to(whole.device)[1:2], weight.to(whole.device)), whole[1:2])
    check(
        lambda backend, x, w, g: backend.normalize_backward(x, w, norm, g),
        x,
        weight,
        random(rows, width, seed=1),
    )


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "tanh", "sigmoid", "softplus"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations(check, kind, gated):
    x = random(5, 600 << gated) ** 3 * 4
    check(lambda backend, x: backend.activate(kind, x, gated), x)
    check(lambda backend, x, gradient: backend.activate_backward(kind, x, gated, gradient), x, random(5, 600))


@pytest.mark.parametrize("backward", [False, True])
def test_rotation(check, backward):
    angles = random(3, 9).repeat(1, 2)
    inputs = random(3, 50), angles.cos(), angles.sin()
    check(lambda backend, x, cos, sin: backend.rotate(x[:, 2:38], cos, sin, backward), *inputs, tolerance=0)


@pytest.mark.parametrize("vocabulary", [2, 301, 20_001])
def test_drawing_and_scoring(check, triton_backend, vocabulary):
    logits, temperatures = 3 * random(5, vocabulary), torch.full((5,), 0.7)
    logits[:, ::3] = -torch.inf
    uniforms = torch.tensor([-1, 0, 0.37, 0.99, 0.6], dtype=torch.float64)
    tokens, logprobs, _ = check(
        lambda backend, *inputs: backend.draw(*inputs), logits, temperatures, uniforms
    )
    last = (each.to(tokens.device)[1:] for each in (logits, temperatures, tokens))
    assert torch.equal(triton_backend.score(*last), logprobs[1:])
    check(
        lambda backend, *inputs: backend.score_backward(*inputs),
        logits,
        temperatures,
        tokens.cpu(),
        random(5),
    )
    check(lambda backend, logits: backend.softmax(logits), logits)


def test_kept_values_come_back(check):
    def run(backend, values, written, read):
        kept = values.new_zeros(9, 16 + backend.kept_words(45), dtype=torch.int32)[:, 16:]
        backend.keep(values, written, kept)
        return backend.recall(kept, read, 45)

    check(run, random(3, 45), torch.tensor([7, -1, 4]), torch.tensor([4, 7, 7]), tolerance=2**-8)


@pytest.mark.parametrize(("moments", "tolerance"), [(2, 1e-5), (1, 1e-2)])
def test_adamw_is_torchs(triton_backend, moments, tolerance):
    start = random(2001).to(triton_backend.device)
    ours, theirs, state = start.clone(), start.clone().requires_grad_(), start.new_zeros(moments * len(start))
    optimizer = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)
    for step in range(1, 9):
        gradient = random(len(start), seed=step).to(start.device)
        assert triton_backend.sum_of_squares(gradient) == pytest.approx(
            float(gradient.square().sum()), rel=1e-5
        )
        theirs.grad = gradient / 2
        optimizer.step()
        triton_backend.adamw(
            ours, gradient, state, AdamWStep(0.5, 0.01, 0.9, 0.999, 1e-8, 0.1, step, 2**32 - step)
        )
        assert not gradient.any()
    assert relative_error(ours - start, theirs.detach() - start) < tolerance
