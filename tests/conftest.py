import functools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import tiny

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


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model: `tiny_model("qwen3")`."""
    return functools.cache(
        lambda family="llama", **changes: tiny.save(tmp_path_factory.mktemp(family), family, **changes)
    )


@pytest.fixture
def threads():
    """Sets the thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
