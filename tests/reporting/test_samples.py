import tracemalloc
from types import SimpleNamespace

import pytest

from posttrain.evaluation.samples import Sample
from posttrain.reporting.page import Sources
from posttrain.reporting.runs import Samples
from posttrain.sampler import Rollout

LOOP = {"error_spans": [{"kind": "repeated", "start": 2, "end": 20}]}


def chosen(most, *folders):
    return Samples.of(Sources.read([str(each) for each in folders]).runs, most)


def test_a_limit_is_stated_spread_over_the_run_and_keeps_rare_errors(write_run):
    rows = [{"step": 1 + at // 100} | (LOOP if at % 250 == 7 else {}) for at in range(1000)]
    samples = chosen(60, write_run("a", [{"step": 10}], rows))
    steps = [line.step for _, line in samples.shown]
    assert len(steps) == 60 and steps == sorted(steps) and set(steps) == set(range(1, 11))
    assert sum(bool(line.error_spans) for _, line in samples.shown) == 4
    assert "60 of 1,000 samples" in samples.coverage and "--samples" in samples.coverage


def test_a_short_run_leaves_its_room_to_a_long_one(write_run):
    runs = [write_run(f"of{count}", [{"step": 1, "samples": count}], [{}] * count) for count in (50, 4)]
    names = [name for name, _ in chosen(20, *runs).shown]
    assert (names.count("of50"), names.count("of4")) == (16, 4)
    assert (chosen(0, *runs).total, chosen(0, *runs).shown) == (54, [])


def test_the_log_is_streamed(write_run):
    run = write_run("a", [{"step": 1}], [{"response": "x" * 10_000}] * 1000)
    tracemalloc.start()
    total = chosen(5, run).total
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1000 and peak < 1_000_000  # a tenth of the file


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("é😀 " + "ab" * 12 + "!", [("é😀 ab", ""), ("ab" * 11, "repeated"), ("!", "")]),
        ("é😀 ababab", [("é😀 ab", ""), ("abab", "repeated")]),  # as a stop string would cut it
    ],
)
def test_error_tokens_are_marked_in_characters(write_run, text, pieces):
    ids = list(("é😀 " + "ab" * 12 + "!").encode())  # a token for each byte
    rollout = Rollout([0], ids, [-1.0] * len(ids), text, "stop", 1.0, 1.0)
    item = SimpleNamespace(prompt="p", gold="")
    record = Sample(item, rollout, None, lambda some: bytes(some).decode(errors="replace")).record()
    [row] = chosen(1, write_run("a", [{"step": 1}], [record])).for_script()["samples"]
    assert row["pieces"] == pieces
