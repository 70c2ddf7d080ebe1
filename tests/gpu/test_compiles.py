import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from posttrain.kernels import gpu

# What a block may have. The first is that of compute capability 8.6, which is less than 8.0's.
SHARED_MEMORY = {"80": 99 * 1024, "89": 99 * 1024, "90": 227 * 1024}


@pytest.mark.slow
def test_every_launch_of_every_family_and_scheme_compiles(tmp_path):
    """In a process of its own, as Triton chooses its interpreter when it is imported."""
    subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_ahead", tmp_path / "shared.json"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    shared = json.loads((tmp_path / "shared.json").read_text())
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert set(shared["80"]) == set(shared["90"]) == set(re.findall(r"@kernel\ndef (\w+)", source))
    for capability, limit in SHARED_MEMORY.items():
        assert max(shared[capability].values()) <= limit, shared[capability]
