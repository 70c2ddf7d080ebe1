"""A plugin that stands in for a card: a second torch device, with a thread for its backward pass, and graphs.

It finds a tensor on the wrong device, and a graph that waits for the host or has gone stale. The CPU's
kernels do the arithmetic, so it says nothing of a real card's bits or speed.
"""

import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from posttrain import kernels
from posttrain.kernels import choice


class Graph(TorchDispatchMode):
    """Replays the calls that it saw, on the very tensors that they had."""

    capturing = None

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return self.record(partial(function, **options or {}), arguments)

    def record(self, function, arguments):
        with _disable_current_modes():
            result = function(*arguments)
            self._calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (arguments, result))))
        return result

    def replay(self):
        for function, arguments, result in self._calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(graph, pool, capture_error_mode):
    Graph.capturing = graph
    try:
        with graph:
            yield
    finally:
        Graph.capturing = None


class NativeKernels:
    """The CPU's, on tensors that must lie on the card."""

    name, has_fp8 = "mock-card", False

    def __init__(self, device):
        self.device, self._native = device, next(iter(kernels.backends().values()))
        self.sizes = self._native.sizes

    def fuse(self, layer):
        return None

    def keep(self, values, rows, kept):
        self._run("keep", values, rows % len(kept), kept)  # -1 is the spare row

    def adamw(self, weights, *rest):
        self._run("adamw", weights, *rest)
        torch.autograd.graph.increment_version(weights)

    def __getattr__(self, name):
        return partial(self._run, name)

    def _run(self, name, *arguments, **options):
        def kernel(arguments, options):
            arguments, options = tree_map_only(torch.Tensor, on_host, (arguments, options))
            return tree_map_only(torch.Tensor, on_card, getattr(self._native, name)(*arguments, **options))

        return (
            Graph.capturing.record(kernel, (arguments, options))
            if Graph.capturing
            else kernel(arguments, options)
        )


def on_host(tensor):
    """The same memory."""
    assert not tensor.is_cpu, "a kernel was given a tensor of the host's"
    return torch.ops.mock_card.on_host(tensor.detach())


def on_card(tensor):
    moved = torch.empty_like(tensor, device="card")
    on_host(moved).copy_(tensor)
    return moved


@pytest.fixture(scope="session")
def card_device(tmp_path_factory):
    library, root = tmp_path_factory.mktemp("card") / "card.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(["c++", Path(__file__).with_suffix(".cpp"), *flags, "-o", library], check=True)
    torch.ops.load_library(library)
    torch.utils.rename_privateuse1_backend("card")
    module = Mock(
        [
            "is_available",
            "device_count",
            "current_device",
            "get_rng_state",
            "set_rng_state",
            "manual_seed_all",
            "_is_in_bad_fork",
        ]
    )
    module.device_count.return_value, module.current_device.return_value = 1, 0
    torch._register_device_module("card", module)
    return torch.device("card", 0)


@pytest.fixture(autouse=True)
def mock_card(card_device, monkeypatch):
    monkeypatch.setattr(choice, "_own_card", lambda: card_device)
    monkeypatch.setattr(choice, "_triton", lambda device: NativeKernels(card_device))
    for name, stand_in in {
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": tuple,
        "set_sync_debug_mode": lambda mode: torch.ops.mock_card.allow_waiting(mode != "error"),
        "mem_get_info": lambda device: (4 << 30, 4 << 30),
        "memory_reserved": lambda device: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
