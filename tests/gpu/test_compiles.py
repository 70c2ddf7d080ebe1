import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from posttrain.kernels import gpu

SMALLEST_SHARED_MEMORY = 99 * 1024  # of a block, on compute capabilities 8.6 and 8.9


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "limit"), [(80, SMALLEST_SHARED_MEMORY), (90, 227 * 1024)])
def test_every_kernel_compiles_ahead_of_time(capability, limit):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu.compile_ahead", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
    )
    shared = json.loads(printed)
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert set(shared) == set(re.findall(r"@kernel\ndef (\w+)", source))
    assert max(shared.values()) <= limit, shared
