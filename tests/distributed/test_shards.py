import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from posttrain.distributed import current_group, in_process_group
from posttrain.train.rl import RLTrainer
from posttrain.train.settings import RLSettings
from posttrain.train.sharding import Shards
from tests.forks import arguments
from tests.tiny import loaded


def held(tensors):
    return sum(each.untyped_storage().nbytes() for each in tensors if each is not None and not each.is_meta)


def test_each_of_three_processes_holds_a_third_of_the_matrices(jobs, forks, tiny_model, monkeypatch):
    settings = RLSettings(**jobs.rl("run", model=tiny_model(num_hidden_layers=3), shard=True))
    in_transit, send = [], Shards._send

    def watched(self, shard):
        foreign = (each for each, owner in self.owners.items() if owner != self.group.rank)
        in_transit.append({each for each in foreign if each.grad is not None})
        assert in_transit[-1] <= {weight.parameter for weight in shard.matrix.weights}
        send(self, shard)

    @in_process_group()
    def work():
        trainer = loaded(RLTrainer(settings))
        assert trainer.step()[0]["updates"] == 1 and any(in_transit)
        matrices = {
            name: trainer.optimizer.local.parameters[name]
            for name in trainer.policy.network.hidden_matrices()
        }
        third = pytest.approx(4 * sum(each.numel() for each in matrices.values()) / 3, rel=0.01)
        assert held(matrices.values()) == third
        assert held(each.grad for each in matrices.values()) == third
        assert held(trainer.optimizer.local.state[name] for name in matrices) == third

    monkeypatch.setattr(Shards, "_send", watched)
    forks.finish(work, processes=3)


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_on_one_process_reaches_nobodys_weights(jobs, forks):
    settings = RLSettings(**jobs.rl("run", shard=True))

    @in_process_group()
    def work():
        trainer = loaded(RLTrainer(settings))
        optimizer, policy, group = trainer.optimizer, trainer.policy, current_group()
        before, backward = [each.clone() for each in optimizer.collect()], policy.backward
        policy.backward = partial(backward, divisor=1 if group.is_rank_zero else torch.nan)
        assert trainer.step()[0]["skipped_updates"] == 1
        after = list(optimizer.collect())
        assert not group.is_rank_zero or all(map(torch.equal, before, after))
        policy.backward = backward
        assert trainer.step()[0]["updates"] == 1

    forks.finish(work)


@pytest.mark.slow
def test_torchrun_takes_the_same_flags(jobs):
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [
        sys.executable,
        "-m",
        *launcher,
        "-m",
        "posttrain",
        *arguments("rl", **jobs.rl("run", shard=True, json=True)),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["responses"], result["updates"], result["mismatch_max"]) == (40, 2, 0)
    assert "in each of 2 processes" in done.stderr
