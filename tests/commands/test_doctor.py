import torch

import posttrain
from posttrain.cli import main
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
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
