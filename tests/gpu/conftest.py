"""These run on the card under `make test-gpu`, and otherwise in the interpreter, if they can."""

import numpy as np
import pytest

from posttrain import kernels
from tests.environment import ON_CARD


def product_rounded_once(left, right, dtype):
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(dtype)


@pytest.fixture(autouse=True)
def triton_backend(request, monkeypatch):
    pytest.importorskip("triton")
    if request.node.get_closest_marker("card") and not (ON_CARD or "mock_card" in request.fixturenames):
        pytest.skip("needs a GPU: make test-gpu")
    monkeypatch.setenv("POSTTRAIN_KERNELS", "triton")
    if not ON_CARD:
        # The interpreter multiplies by BLAS, whose order of sums, unlike a tensor core's, depends on the row.
        monkeypatch.setattr(np, "matmul", product_rounded_once)
    with np.errstate(all="ignore"):  # masked lanes hold anything
        yield kernels.backend()
