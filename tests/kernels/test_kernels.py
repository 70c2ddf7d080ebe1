"""Each native back end against the reference, and against every other for identical bits."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from posttrain import UserError, kernels
from posttrain.kernels import AdamWStep, Attention, Norm, round_up
from posttrain.model import PackedBatch
from posttrain.sampler import Rollout
from tests import recurrences
from tests.tiny import packed, random, relative_error

REFERENCE = kernels.backends()["reference"]
NATIVE = [each for each in kernels.backends().values() if each is not REFERENCE]
BITS = [(8, 16), (4, 16), (8, 8), (4, 8), (32, 32)]


def check(run, tolerance=1e-5):
    """`run(backend)` gives a tensor or several. Returns the native result."""
    results = [run(backend) for backend in (*NATIVE, REFERENCE)]
    first, *others, expected = [each if isinstance(each, tuple) else (each,) for each in results]
    for other in others:
        assert_close(other, first, rtol=0, atol=0)
    for actual, wanted in zip(first, expected, strict=True):
        assert_close(actual, wanted, rtol=0, atol=tolerance * max(1, float(wanted.abs().max())))
    return results[0]


def test_the_native_kernels_are_in_use():
    assert kernels.backend().name.startswith("cpu-")
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert kernels.backend().name in ("cpu-avx2", "cpu-avxvnni", "cpu-avx512", "cpu-amx")


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("POSTTRAIN_KERNELS", "abacus")
    with pytest.raises(UserError, match="cpu-portable"):
        kernels.backend()


@pytest.mark.parametrize(
    ("bits", "kind"), [(8, gguf.GGMLQuantizationType.Q8_0), (4, gguf.GGMLQuantizationType.Q4_0)]
)
def test_weights_are_ggufs(bits, kind):
    weights = random(1, 50, 96)
    ours = check(lambda backend: backend.unpack(packed(backend, weights, bits), 0), tolerance=0).numpy()
    theirs = gguf.dequantize(gguf.quantize(weights[0].numpy(), kind), kind)
    assert np.mean(ours == theirs) > 0.98  # they choose levels before rounding the scale, and we after
    assert np.array_equal(gguf.dequantize(gguf.quantize(ours, kind), kind), ours)


@given(st.integers(1, 140), st.integers(1, 50), st.integers(1, 130), st.sampled_from(BITS), st.booleans())
def test_linear(rows, outputs, inputs, bits, extras):
    weights, x = random(1, outputs, inputs), random(rows, inputs)
    bias, residual = (random(outputs), random(rows, outputs)) if extras else (None, None)
    whole = check(
        lambda backend: backend.linear(x, packed(backend, weights, bits[0]), bits[1], None, bias, residual)
    )
    last = None if residual is None else residual[-1:]
    alone = NATIVE[0].linear(x[-1:], packed(NATIVE[0], weights, bits[0]), bits[1], None, bias, last)
    assert torch.equal(alone, whole[-1:])


@pytest.mark.parametrize("bits", BITS)
def test_linear_never_saturates(bits):
    weights, x = torch.ones(1, 16, 64), torch.tensor([[1.0], [-1.0]]).repeat(8, 64)
    weights[0, 8:] = -1
    result = check(lambda backend: backend.linear(x, packed(backend, weights, bits[0]), bits[1]))
    assert_close(result, x @ weights[0].T, rtol=1e-3, atol=0)


@pytest.mark.parametrize("bits", BITS)
def test_a_nan_reaches_its_own_row_only(bits):
    x = random(20, 40)
    x[1, 37] = torch.nan
    for backend in NATIVE:
        result = backend.linear(x, packed(backend, random(1, 5, 40), bits[0]), bits[1])
        assert result.isnan().tolist() == [[row == 1] * 5 for row in range(20)]


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("inputs", [1024, 1025, 2100])
def test_linear_with_more_inputs_than_amx_takes_in_one_run(bits, inputs):
    weights, x = random(1, 18, inputs), random(17, inputs)
    check(lambda backend: backend.linear(x, packed(backend, weights, bits[0]), bits[1]))


@given(st.lists(st.integers(0, 70), min_size=1, max_size=4).filter(sum), st.sampled_from(BITS))
def test_experts(counts, bits):
    weights, x = random(len(counts), 20, 40), random(sum(counts), 40)
    check(
        lambda backend: backend.linear(
            x, packed(backend, weights, bits[0]), bits[1], torch.tensor(counts).cumsum(0)
        )
    )


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 130), st.sampled_from([4, 8, 32]))
@example(rows=3, outputs=8300, inputs=20, bits=8)  # A head is taken in several slabs.
def test_linear_backward(rows, outputs, inputs, bits):
    weights, x, gradient = (
        random(1, outputs, inputs),
        random(rows, inputs, seed=1),
        random(rows, outputs, seed=2),
    )

    def run(backend):
        total = torch.ones(outputs, inputs)
        backend.add_weight_gradient(gradient, x, total)
        return backend.input_gradient(gradient, packed(backend, weights, bits), 0), total

    check(run, tolerance=3e-3)


def test_the_largest_backward_sums_fit():
    total = torch.zeros(3, 3)
    NATIVE[0].add_weight_gradient(torch.ones(256, 3), -torch.ones(256, 3), total)
    assert_close(total, torch.full((3, 3), -256.0))


@given(
    st.lists(
        st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=3)),
        min_size=1,
        max_size=2,
    ),
    st.sampled_from([(1, 1, 6), (6, 2, 16), (2, 1, 40)]),
    st.sampled_from([0, 1, 7]),
    st.sampled_from([0.0, 2.0]),
    st.sampled_from([torch.float16, torch.float32]),
)
def test_attention(families, heads, window, soft_cap, dtype):
    batch = PackedBatch(
        [
            Rollout([number] * prompt, [0] * length, [], "", "stop", 1, 0)
            for number, (prompt, lengths) in enumerate(families)
            for length in lengths
        ]
    )
    (query_heads, kv_heads, width), rows = heads, len(batch.tokens)
    q, gradient = random(rows, query_heads * width), random(rows, query_heads * width, seed=1)
    k, v = random(rows, kv_heads * width, seed=2), random(rows, kv_heads * width, seed=3)
    shape = Attention(width, window, width**-0.5, soft_cap)

    def cache():
        return torch.full((2, kv_heads, batch.slots, round_up(width)), torch.nan, dtype=dtype)

    bulk = check(lambda backend: backend.attend(q, k, v, batch.slot_mapping, shape, cache()))
    check(lambda backend: backend.attend_backward(q, k, v, batch.slot_mapping, shape, gradient))
    growing = cache()
    for row in range(rows):
        one = [each[row : row + 1] for each in (q, k, v, batch.slot_mapping)]
        assert torch.equal(NATIVE[0].attend(*one, shape, growing)[0], bulk[row])
    blocks = torch.arange(batch.slots // 16, dtype=torch.int32)
    for table in (blocks.flip(0), blocks.roll(2)):  # No blocks are adjacent, and then most are.
        paged = check(lambda backend, t=table: backend.attend(q, k, v, batch.slot_mapping, shape, cache(), t))
        assert torch.equal(paged, bulk)


@given(st.integers(1, 40), st.integers(2, 70), st.booleans())
def test_norms(rows, width, centred):
    x, weight, norm = random(rows, width) + torch.arange(width), random(width), Norm(1e-5, centred)
    check(lambda backend: backend.normalize(x, weight, weight.flip(0) if centred else None, norm))
    check(lambda backend: backend.normalize_backward(x, weight, norm, random(rows, width, seed=1)), 1e-4)


@given(
    st.integers(1, 5),
    st.integers(1, 40),
    st.sampled_from(["silu", "gelu_tanh", "tanh", "sigmoid", "softplus"]),
    st.booleans(),
)
def test_activations(rows, width, kind, gated):
    x = random(rows, width << gated) ** 3 * 4
    check(lambda backend: backend.activate(kind, x, gated))
    check(lambda backend: backend.activate_backward(kind, x, gated, random(rows, width)))


@given(st.integers(1, 20), st.booleans())
def test_rotation(half, backward):
    angles = random(3, half).repeat(1, 2)
    check(lambda backend: backend.rotate(random(3, 4 * half), angles.cos(), angles.sin(), backward), 0)


@given(st.integers(1, 700), st.floats(0.25, 2))
def test_drawing_and_scoring(vocabulary, temperature):
    logits, temperatures = 3 * random(4, vocabulary), torch.full((4,), temperature)
    logits[:, 1::3] = -torch.inf
    uniforms = torch.tensor([-1, 0, 0.37, 0.99], dtype=torch.float64)
    tokens, logprobs, _ = check(lambda backend: backend.draw(logits, temperatures, uniforms))
    assert torch.equal(NATIVE[0].score(logits, temperatures, tokens), logprobs)
    check(lambda backend: backend.score_backward(logits, temperatures, tokens, random(4)))
    check(lambda backend: backend.softmax(logits))


def test_temperature_applies_to_the_log_probability():
    logprob = check(
        lambda backend: backend.score(torch.tensor([[2.0, 0]]), torch.tensor([0.5]), torch.tensor([0]))
    )
    assert float(logprob) == pytest.approx(-0.0181, abs=1e-4)


@given(st.integers(1, 200))
def test_kept_values_come_back(width):
    def run(backend):
        kept = torch.zeros(9, backend.kept_words(width), dtype=torch.int32)
        backend.keep(random(3, width), torch.tensor([7, 0, 4]), kept)
        return backend.recall(kept, torch.tensor([4, 7, 7]), width)

    check(run, tolerance=2**-15)


@pytest.mark.parametrize("backend", kernels.backends().values(), ids=kernels.backends())
@pytest.mark.parametrize(("moments", "tolerance"), [(2, 1e-5), (1, 1e-2)])
def test_adamw_is_torchs(backend, moments, tolerance):
    start = random(20_001)
    ours, theirs, state = start.clone(), start.clone().requires_grad_(), torch.zeros(moments * len(start))
    optimizer = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.1)
    for step in range(1, 9):
        gradient = random(len(start), seed=step)
        assert backend.sum_of_squares(gradient) == pytest.approx(float(gradient.norm() ** 2), rel=1e-5)
        theirs.grad = gradient / 2
        optimizer.step()
        backend.adamw(ours, gradient, state, AdamWStep(0.5, 0.01, 0.9, 0.999, 1e-8, 0.1, step, step))
        assert not gradient.any()
    assert relative_error(ours - start, theirs.detach() - start) < tolerance


def test_a_bf16_variance_decays():
    state, weights = torch.ones(4096), torch.zeros(4096)
    for step in range(1, 501):
        NATIVE[0].adamw(
            weights,
            torch.zeros(4096),
            state,
            AdamWStep(1, 0, 0.9, 0.999, 1e-8, 0, step, step * 2654435761 % 2**32),
        )
    assert float(state.view(torch.bfloat16)[1::2].float().mean()) == pytest.approx(0.999**500, rel=0.01)


def test_arguments_that_would_overrun_memory_are_refused():
    backend, x = NATIVE[0], random(1, 16)
    with pytest.raises(ValueError, match="another shape"):
        backend.linear(random(1, 64), packed(backend, random(1, 4, 32), 8), 16)
    with pytest.raises(ValueError, match="out of range"):
        backend.score(x, torch.ones(1), torch.tensor([16]))
    with pytest.raises(ValueError, match="outside the cache"):
        slot_mapping = torch.tensor([[0, 0, 0, 16]], dtype=torch.int32)
        backend.attend(x, x, x, slot_mapping, Attention(16, 0, 1, 0), torch.zeros(2, 1, 16, 16))
    for table, message in (([0], "outside the cache"), ([0, 2], "out of range"), ([0, -1], "out of range")):
        with pytest.raises(ValueError, match=message):
            cache = torch.zeros(2, 1, 32, 16), torch.tensor(table, dtype=torch.int32)
            backend.attend(x, x, x, slot_mapping, Attention(16, 0, 1, 0), *cache)


@pytest.mark.parametrize("rule", recurrences.RULES, ids=str)
def test_recurrences(rule):
    check(lambda backend: recurrences.forward_and_backward(rule, backend, *recurrences.case(rule)))
