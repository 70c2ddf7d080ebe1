import subprocess
import sys
from pathlib import Path

import pytest

from tests.environment import ON_CARD


@pytest.mark.slow
@pytest.mark.skipif(ON_CARD or sys.platform != "linux", reason="for Linux machines with no GPU")
def test_the_tests_that_need_a_card_pass_on_a_mock():
    """In a process of their own, as a device cannot be taken out of torch again."""
    tests = ["-m", "card", Path(__file__).with_name("test_models.py")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.gpu.mock_card", *tests]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
