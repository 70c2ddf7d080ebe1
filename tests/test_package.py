import os
import runpy
import tomllib
from pathlib import Path

import pytest

import posttrain


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert posttrain.__version__ == project["version"]


def test_every_public_name_resolves_and_no_other():
    assert {"Policy", "Rollout", "rl", "eval", "grade", "UserError"} <= set(dir(posttrain))
    assert all(hasattr(posttrain, name) for name in posttrain.__all__)
    assert not hasattr(posttrain, "no_such_command")


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_threads_spin_briefly_unless_the_user_has_chosen(monkeypatch, given, spins):
    monkeypatch.setattr(os, "environ", dict(given))
    runpy.run_path(posttrain.__file__)
    assert os.environ.get("GOMP_SPINCOUNT") == spins
