import functools
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import tiny, tiny_vision
from tests import tiny_agent as agent

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("repeatable")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the other processes share the rest meanwhile."""
    items.sort(key=lambda item: item.path.name not in ("test_real_model.py", "test_compiles.py"))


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


@pytest.fixture(scope="session")
def tiny_tower(tmp_path_factory):
    return tiny_vision.save_tower(tmp_path_factory.mktemp("tower"))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory, tiny_model):
    return tiny_vision.save_vlm(tmp_path_factory.mktemp("vlm"), tiny_model())


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows to a file, and returns its path."""

    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def tiny_agent(tmp_path_factory):
    """The folder of a tiny model that calls tools. It also holds tools.py and counter.py."""
    return agent.save(tmp_path_factory.mktemp("agent"))
