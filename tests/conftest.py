import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def shared_data():
    """A folder of public data sets that the project does not ship; POSTTRAIN_TEST_DATA names it."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("POSTTRAIN_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public test data sets are not on this machine")
    return folder
