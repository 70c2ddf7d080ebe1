import pytest
from PIL import Image
from torch.testing import assert_close

from benchmarks.finetune import vision
from benchmarks.spectra import agreement, findings, selection, sets, speed, vectors
from posttrain.data import Example
from posttrain.model import ModelSource, verify
from posttrain.quant import SCHEMES
from posttrain.selection.vectors import hidden_vectors
from tests import tiny


@pytest.fixture
def paper(tiny_model, jsonl, tmp_path):
    """The flags of a study on stand-ins for the paper's sets."""
    for number, name in enumerate(sets.FILES.values()):
        values = [dict.fromkeys(sets.METRICS.values(), 1 / (2 + number + n)) for n in range(3)]
        jsonl(
            (
                {"instruction": f"Q{number}", "output": "word " * (8 + number + n)} | values[n]
                for n in range(3)
            ),
            f"{name}.jsonl",
        )
    return ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--model", tiny_model(), "--rows", "3"]


@pytest.mark.slow
def test_the_spectra_studies_report(paper, tiny_model, tmp_path, capsys):
    assert findings.main([*paper, "--others", tiny_model("gpt2"), "--family-rows", "2"]) == 0
    assert "| Reward, high − low |" in capsys.readouterr().out
    judge = tiny_model(chat=True, max_position_embeddings=512)
    assert agreement.main([*paper, "--rows", "1", "--ifd-model", tiny_model(), "--judge", judge]) == 0
    assert "| IFD | 8 of 8 |" in capsys.readouterr().out
    small = [
        "--tokens",
        "200",
        "--seeds",
        "2",
        "--by",
        "reward",
        "--eval-data",
        str(tmp_path / "reasoning_s1_r1.jsonl"),
    ]
    assert selection.main([*paper, *small]) == 0
    assert "\nreward " in capsys.readouterr().out


def test_the_spectra_benchmark_checks_its_peer(paper, tiny_model, tmp_path, capsys):
    data = str(tmp_path / "reasoning_s1_r1.jsonl")
    assert speed.main(["--data", data, "--model", tiny_model(), "--short", "200", "1"]) == 0
    assert float(capsys.readouterr().out.splitlines()[2].split("|")[-2]) < 1e-3


def test_the_vision_study_holds_out_its_questions(tiny_vlm, jsonl, tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    rows = [
        {"image": "a.png", "question": f"{n}?", "answer": answer}
        for n, answer in enumerate(["yes", "red"] * 2)
    ]
    jsonl(rows[:3], "train.jsonl"), jsonl(rows[2:], "test.jsonl")
    assert vision.main(["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--model", tiny_vlm]) == 0
    shown = capsys.readouterr().out
    assert "2 training questions" in shown
    assert "same answer to 2 of 2" in shown


def test_the_vector_benchmarks_peer_computes_the_same_vectors(tiny_model):
    source = ModelSource(tiny_model())
    rows = [[Example(list(range(3, 5 + length)), [7, 8])] for length in (9, 1, 4)]
    ours = hidden_vectors(verify.load_network(source, SCHEMES["none"]), SCHEMES["none"], rows)
    assert_close(vectors.plain_vectors(tiny.plain(tiny_model()).base_model, rows), ours, atol=1e-4, rtol=0)
