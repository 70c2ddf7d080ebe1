from benchmarks.speed import contenders, report
from benchmarks.speed.machine import Machine
from benchmarks.speed.results import Result
from benchmarks.speed.runner import Outcome
from benchmarks.speed.workload import Workload


def outcome(name, seconds=(), tokens=900, gb=1.0, others=0.0, skipped=None, **details):
    setup = {"versions": {"torch": "2.13.0"}}
    results = [
        Result(setup, repeat, "", "", each, 100, tokens, int(gb * 1e9), others, details)
        for repeat, each in enumerate(seconds)
    ]
    return Outcome(contenders.select([name])[0], results, skipped)


def render(**variants):
    workload = Workload("model", threads=2)
    machine = Machine("Zen 3", ["avx2", "fpu"], 2, 24)
    return report.render(machine, {name: (workload, outcomes) for name, outcomes in variants.items()})


def test_sampling_is_compared_by_tokens_a_second():
    text = render(
        standard=[
            outcome("sample/generate-fp32", [30, 45, 20], gb=2),
            outcome("sample/generate-bf16", skipped="the processor has no bf16 units"),
            outcome("sample/w8a16", [2, 1, 4], tokens=400, gb=0.5),
        ]
    )
    assert "Zen 3 (avx2), 2 cores, 24 GB. torch 2.13.0" in text
    assert "| generate-fp32 | 3 | 30.0 (20.0–45.0) |  | 2.00 |  | 30.00 (20.00–45.00) |" in text
    assert "| w8a16 | 3 | 200.0 (100.0–400.0) | generate-fp32 6.67× | 0.50 | generate-fp32 0.25× |" in text
    assert "sample/generate-bf16 was skipped: the processor has no bf16 units" in text
    assert "other programs" not in text


def test_steps_are_compared_by_seconds_over_shared_repeats():
    split = {"rollout_seconds": 10, "update_seconds": 15}
    text = render(
        standard=[
            outcome("step/trl-fp32", [200], trained_tokens=900, **split),
            outcome("step/w8a16", [25, 50, 50], trained_tokens=450, mismatch_max=0.0, **split),
        ]
    )
    assert "| 50.0 (25.0–50.0) | 10.0 (10.0–10.0) | 15.0 (15.0–15.0) | 50% | 0 | trl-fp32 8.00× |" in text


def test_a_variant_is_compared_with_the_standard_by_time_a_token():
    text = render(standard=[outcome("decode/w4a8", [2])], longer=[outcome("decode/w4a8", [30], tokens=9900)])
    assert "| w4a8 | 1 | 330.0 | 1.00 | 3.00 | 1.50× |" in text


def test_a_busy_machine_is_reported():
    assert "other programs kept 0.6 cores busy" in render(standard=[outcome("sample/none", [2], others=0.6)])
