import re

import pytest
import torch

import posttrain
from posttrain import kernels
from posttrain.cli import main
from posttrain.kernels import choice
from posttrain.kernels.reference import ReferenceBackend


def test_it_describes_this_machine(threads):
    threads(1)
    result = posttrain.doctor()
    assert result.backend == f"cpu-{result.instruction_set}"
    assert (result.threads, result.versions["torch"]) == (1, torch.__version__)
    assert not any("kernels" in problem for problem in result.problems)


def test_it_names_slow_and_wrong_kernels(monkeypatch):
    monkeypatch.setenv("POSTTRAIN_KERNELS", "reference")
    monkeypatch.setattr(ReferenceBackend, "pack", lambda *_: None)
    report = str(posttrain.doctor())
    assert "wrong product" in report and "many times slower" in report


def test_a_missing_gpu_is_the_users_to_mend(capsys):
    assert main(["doctor", "--device", "cuda"]) == 2
    error = capsys.readouterr().err
    assert "needs an NVIDIA GPU" in error and "--device cpu" in error


@pytest.mark.slow
def test_the_full_check_passes_and_finds_a_wrong_gradient(monkeypatch):
    result = posttrain.doctor(full=True)
    assert len(result.checks) == 8 and "Failed" not in str(result)
    monkeypatch.setattr(kernels.backend(), "add_weight_gradient", lambda *_: None)
    assert "Failed: at --quant w8a16, the gradient" in str(posttrain.doctor(full=True))


def test_gpu_kernels_that_cannot_run_are_explained(monkeypatch, capsys):
    def no_compiler(backend):
        raise RuntimeError("Failed to find C compiler.")

    pytest.importorskip("triton")
    monkeypatch.setattr(choice, "_own_card", lambda: torch.device("cpu"))
    monkeypatch.setattr(choice, "_product_error", no_compiler)
    assert main(["doctor", "--device", "cuda"]) == 2
    assert re.search("Failed to find C compiler.*--device cpu", capsys.readouterr().err, re.DOTALL)
