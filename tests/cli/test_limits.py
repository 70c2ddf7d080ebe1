import pytest

from posttrain.cli import main
from tests.compatibility.stored import STORED

HUGE = "9" * 23
SCORE = "score --model m --data d --out o"
TRIAL = "trial s --eval-data d --out o"


@pytest.mark.parametrize(
    "line",
    [
        *(f"{SCORE} --{name} {HUGE}" for name in ("limit", "max-tokens", "window", "judge-timeout")),
        *(f"select s --out o --{name} {HUGE}" for name in ("rows", "tokens", "rows 1 --seed")),
        *(f"{TRIAL} --tokens {HUGE}", f"sweep s --out o --workers {HUGE}"),
        *(f"{TRIAL} --tokens 9 --{name} {HUGE}" for name in ("seeds", "steps", "workers")),
        *(f"plan FIT --budget 1e18 --{name} {HUGE}" for name in ("problems", "tokens-per-sample")),
        *("plan FIT --budget 1e90", "forecast FIT --at samples=1e999", "forecast FIT --at samples=1e-300"),
        *("fit TABLE --law rl-data --set params=1e90", "fit TABLE --law rl-data --where params!=1e999"),
    ],
)
def test_an_absurd_number_is_refused_with_its_limit(line, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"FIT": STORED / "0.1.0" / "fit.json", "TABLE": STORED / "0.1.0" / "curve.csv"}
    assert main([str(files.get(word, word)) for word in line.split()]) == 2
    message = capfd.readouterr().err.rpartition("error: ")[2]
    assert message.startswith(line.split()[-2])
    assert any(limit in message for limit in ("less than", "to 1e+40", "and 1e100"))
    assert not list(tmp_path.iterdir())
