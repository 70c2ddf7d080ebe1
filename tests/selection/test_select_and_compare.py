import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import posttrain
from posttrain import UserError
from posttrain.selection.comparison import curve_agreement, hedges_g
from posttrain.tables import read_rows, write_rows
from tests import tiny

ROWS = [{"id": n, "instruction": f"Q{n}", "output": "é" + "ab"[n % 2] * n} for n in range(5)]
VALUES = {
    "nuclear_norm": [3, 1, 2, 5, 4],
    "effective_rank": [1, 5, 4, 2, 3],
    "ifd": [0.5, 1.2, 0.9, None, 0.7],
}


@pytest.fixture
def folder(tiny_model, jsonl, tmp_path):
    """A folder of scores whose values are then set."""

    def make(data=None, name="scores", **values):
        posttrain.score(model=tiny_model(), data=data or jsonl(ROWS), out=tmp_path / name)
        lines = tiny.lines_of(tmp_path / name / "scores.jsonl")
        jsonl(
            (
                line | {key: each[at] for key, each in (VALUES | values).items()}
                for at, line in enumerate(lines)
            ),
            f"{name}/scores.jsonl",
        )
        return tmp_path / name

    return make


def test_each_field_is_ranked_in_its_own_direction(folder, tmp_path):
    scores = folder()
    for settings, expected in [
        ({"by": "nuclear_norm", "rows": 3}, [1, 2, 0]),
        ({"by": "effective_rank", "rows": 3}, [1, 2, 4]),
        ({"by": "effective_rank", "rows": 2, "reverse": True}, [0, 3]),
        ({"by": "ifd", "rows": 9}, [2, 4, 0]),
        ({"by": "ifd", "rows": 9, "reverse": True}, [1, 0, 4, 2]),
        ({"by": "length", "tokens": 9 + 8 + 6}, [4, 3]),
    ]:
        assert posttrain.select(scores, out=tmp_path / "best.jsonl", **settings).selected == expected
        assert tiny.lines_of(tmp_path / "best.jsonl") == [ROWS[n] for n in expected]


def test_the_default_is_a_score_that_kept_up_with_random(folder, tmp_path, caplog):
    def default(**values):
        return posttrain.select(folder(**values), rows=1, out=tmp_path / "best.jsonl").by

    assert default(effective_rank_residual=[1] * 5) == "ifd"
    assert default(effective_rank_residual=[1] * 5, ifd=[None] * 5) == "effective_rank_residual"
    assert "neither" not in caplog.text
    assert default(ifd=[None] * 5) == "effective_rank"
    assert "neither ifd nor effective_rank_residual" in caplog.text


def test_random_follows_its_seed(folder, tmp_path):
    scores = folder()
    one, same, other = (
        posttrain.select(scores, by="random", rows=5, seed=seed, out=tmp_path / "a.jsonl").selected
        for seed in (0, 0, 1)
    )
    assert one == same != other
    assert sorted(one) == [0, 1, 2, 3, 4]


def test_rows_are_written_as_they_stood(folder, tmp_path):
    files = {
        "rows.csv": ["Instruction;Output;note", *(f'Q{n};"two\nlines {n}";- 1+{n}' for n in range(5))],
        "odd.jsonl": [
            "",
            *(f'{{"output":"\\u00e9 ",  "instruction": "Q{n}", "x": 1.0e{n}}}' for n in range(5)),
        ],
    }
    for name, (header, *lines) in files.items():
        (tmp_path / name).write_text("\n".join([header, *lines]))
        posttrain.select(
            folder(tmp_path / name, name + ".scores"),
            by="nuclear_norm",
            rows=2,
            out=tmp_path / f"best.{name}",
        )
        assert (tmp_path / f"best.{name}").read_text() == "\n".join([header, lines[1], lines[2], ""]).lstrip()
    table = pa.Table.from_pylist(
        ROWS, pa.schema([("id", pa.int8()), ("instruction", pa.string()), ("output", pa.large_string())])
    )
    pq.write_table(table, tmp_path / "rows.parquet")
    posttrain.select(
        folder(tmp_path / "rows.parquet"), by="nuclear_norm", rows=2, out=tmp_path / "best.parquet"
    )
    assert pq.read_table(tmp_path / "best.parquet") == table.take([1, 2])


def test_what_select_refuses(folder, jsonl, tmp_path):
    scores, good = folder(), {"by": "ifd", "out": tmp_path / "best.jsonl"}
    for changes, message in [
        ({}, "--rows or --tokens"),
        ({"rows": 1, "by": "efective_rank"}, "Did you mean effective_rank"),
        ({"rows": 1, "by": "reward"}, "no reward values"),
        ({"tokens": 2}, "best row alone has 7 tokens"),
        ({"rows": 1, "out": tmp_path / "rows.jsonl"}, "part of the data"),
        ({"rows": 1, "out": tmp_path / "best.xlsx"}, "End it in .jsonl"),
        ({"rows": 1, "out": scores / "scores.jsonl"}, "one of the sources"),
        ({"rows": 3, "data": jsonl(ROWS[::-1], "other.jsonl")}, "not the row that was scored"),
    ]:
        with pytest.raises(UserError, match=message):
            posttrain.select(scores, **good | changes)
    with pytest.raises(UserError, match="holds no scores"):
        posttrain.select(tmp_path, rows=1, **good)
    moved = shutil.move(tmp_path / "rows.jsonl", tmp_path / "moved.jsonl")
    assert posttrain.select(scores, rows=1, data=moved, **good).selected == [2]


@pytest.mark.parametrize("name", ["best.jsonl", "best.csv", "best.parquet"])
def test_select_replaces_only_an_earlier_selection(folder, jsonl, tmp_path, name):
    scores, out = folder(), tmp_path / name
    other = folder(jsonl([row | {"id": 9} for row in ROWS], "other.jsonl"), "other")
    posttrain.select(other, by="random", rows=4, out=out)
    posttrain.select(scores, by="nuclear_norm", rows=2, out=out)
    copy = shutil.copy(out, tmp_path / f"copy-{name}")  # without its digest, as older selections are
    posttrain.select(scores, by="nuclear_norm", rows=3, out=copy)
    assert len(list(read_rows(copy))) == 3

    write_rows(list(read_rows(tmp_path / "rows.jsonl"))[:2], out)
    for theirs in (out, scores / "layers.parquet"):
        before = theirs.read_bytes()
        with pytest.raises(UserError, match="is not a selection"):
            posttrain.select(scores, by="nuclear_norm", rows=2, out=theirs)
        assert theirs.read_bytes() == before


def test_a_plot_and_a_report_replace_only_their_own_kind(folder, tmp_path):
    scores = folder()
    for path, write in [
        (tmp_path / "curves.svg", lambda path: posttrain.compare(scores, plot=path)),
        (tmp_path / "index.html", lambda path: posttrain.report(scores, out=path)),
    ]:
        write(path)
        path.write_text(path.read_text() + "stale")
        write(path)
        assert not path.read_text().endswith("stale")
        path.write_text("<p>Mine, on posttrain report and Matplotlib.</p>")
        with pytest.raises(UserError, match="exists, and is not a"):
            write(path)
        assert path.read_text().startswith("<p>Mine")


def test_compare_gives_effects_correlations_and_curves(folder, tmp_path):
    first, second = folder(), folder(name="$\\broken$", nuclear_norm=[13, 11, 12, 15, 14])
    result = posttrain.compare(first, second, plot=tmp_path / "curves.png")
    one, other = result.sets
    assert one.means["nuclear_norm"].interval == pytest.approx(
        (3 - 1.5074, 3 + 1.5074), abs=1e-4
    )  # t = 2.1318
    assert other.effects["nuclear_norm"].value == pytest.approx(10 / 2.5**0.5 * 28 / 31)
    assert other.effects["nuclear_norm"].interval[0] > 0 > other.effects["effective_rank"].interval[0]
    assert one.correlations["nuclear_norm"]["effective_rank"] == pytest.approx(1 - 6 * 34 / 120)
    assert other.curve_agreement["effective_rank"] == pytest.approx(1)
    layers = pq.read_table(first / "layers.parquet").to_pylist()
    own = [each["effective_rank"] for each in layers if (each["projection"], each["layer"]) == ("k", 0)]
    assert one.layers[0]["effective_rank"] == pytest.approx(np.mean(own))
    assert (tmp_path / "curves.png").stat().st_size > 0
    assert "Hedges' g" in str(result)


def test_curves_are_matched_by_relative_depth():
    def layers(values):
        return [
            {"projection": kind, "nuclear_norm": each, "effective_rank": -each}
            for kind in "qkvo"
            for each in values
        ]

    assert curve_agreement(layers([0, 2, 0]), layers([0, 1, 2, 1, 0]))["nuclear_norm"] == pytest.approx(1)
    assert curve_agreement(layers([0, 1]), layers([2, 1, 0]))["effective_rank"] == pytest.approx(-1)
    assert np.isnan(hedges_g(np.ones(3), np.ones(3)))
