import json
import shutil
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from posttrain import Policy, UserError
from tests import tiny


@pytest.fixture(scope="module")
def policy(tiny_model):
    return Policy.load(tiny_model(), "none")


def test_greedy_decoding_is_generates(policy, tiny_model):
    [rollout] = policy.sample(["2 + 3 ="], max_new_tokens=40, temperature=0)
    ids = tiny.plain(tiny_model()).generate(
        torch.tensor([rollout.prompt_ids]), max_new_tokens=40, do_sample=False
    )
    assert rollout.prompt_ids + rollout.token_ids == ids[0].tolist()


def test_tokens_are_drawn_from_the_models_distribution(policy, tiny_model):
    rollouts = policy.sample(["x"], n=3000, max_new_tokens=1, temperature=0.7)
    probabilities = tiny.plain_logits(tiny.plain(tiny_model()), rollouts[0])[0].detach().double().softmax(0)
    counts, likely = Counter(each.token_ids[0] for each in rollouts), probabilities.topk(20)
    observed, expected = [counts[token] for token in likely.indices.tolist()], (3000 * likely.values).tolist()
    assert chisquare([*observed, 3000 - sum(observed)], [*expected, 3000 - sum(expected)]).pvalue > 0.01
    assert rollouts[0].entropy == pytest.approx(float(torch.special.entr(probabilities).sum()), abs=1e-4)


def test_seeds_and_repeated_prompts_give_new_samples(policy):
    rollouts = [
        each for seed in (0, 1) for each in policy.sample(["x", "x"], n=2, max_new_tokens=8, seed=seed)
    ]
    assert len({tuple(each.token_ids) for each in rollouts}) == 8


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (None, 0.6), (40, 0.8), (1000, 1e-6)])
def test_the_learner_normalises_over_the_samplers_support(tiny_model, top_k, top_p):
    policy, plain = Policy.load(tiny_model(), "none"), tiny.plain(tiny_model())
    rollouts = policy.sample(["x", "yz"], n=2, max_new_tokens=6, temperature=0.7, top_k=top_k, top_p=top_p)
    warp = LogitsProcessorList([TopKLogitsWarper(top_k or 1000), TopPLogitsWarper(top_p)])
    for rollout, ours in zip(rollouts, policy.logprobs(rollouts), strict=True):
        logits = warp(None, tiny.plain_logits(plain, rollout).detach())
        assert ours.tolist() == rollout.logprobs
        assert_close(ours, logits.log_softmax(1)[range(len(ours)), rollout.token_ids], rtol=0, atol=1e-4)

    with torch.no_grad():  # the likeliest tokens are now others, and the support must not follow them
        policy.parameters()[-1].neg_()
    scored = torch.cat(policy.logprobs(rollouts, grad=True))
    scored.sum().backward()
    assert scored.isfinite().all() and tiny.flat_gradient(policy.parameters()).isfinite().all()


def test_each_stop_id_stops_and_the_checkpoints_own_sampling_is_ignored(policy, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    own = {"eos_token_id": list(range(40)), "top_k": 1, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(own))
    endless = policy.sample(["x"], n=30, max_new_tokens=8, ignore_eos=True)
    Policy.load(folder).save(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/generation_config.json").read_text())
    assert {name: saved[name] for name in own} == own | {"eos_token_id": [*range(40), tiny.END]}
    stopped = Policy.load(folder, "none").sample(["x"], n=30, max_new_tokens=8)
    for whole, rollout in zip(endless, stopped, strict=True):
        end = next(
            (at + 1 for at, token in enumerate(whole.token_ids) if token < 40 or token == tiny.END), None
        )
        assert (rollout.token_ids, rollout.finish_reason) == (
            whole.token_ids[:end],
            "stop" if end else "length",
        )
    assert {each.finish_reason for each in stopped} == {"stop", "length"}
    assert len({each.token_ids[-1] for each in stopped if each.finish_reason == "stop"}) > 1


def test_a_stop_string_may_span_tokens(policy):
    printable = [each for each in policy.sample(["x"], n=200, max_new_tokens=6) if len(each.token_ids) == 6]
    whole = next(each for each in printable if max(each.token_ids[:4]) < 94 and len(set(each.token_ids)) == 6)
    stopped = policy.sample(["x"], n=200, max_new_tokens=6, stop=whole.text[1:4])
    rollout = next(each for each in stopped if each.token_ids[:4] == whole.token_ids[:4])
    assert (rollout.text, len(rollout.token_ids), rollout.finish_reason) == (whole.text[0], 4, "stop")


def test_a_prompt_is_computed_once_and_finished_sequences_leave(policy, monkeypatch):
    rows, next_logits = [], policy.network.next_logits
    monkeypatch.setattr(
        policy.network,
        "next_logits",
        lambda tokens, *rest: rows.append(len(tokens)) or next_logits(tokens, *rest),
    )
    monkeypatch.setattr(policy.sampler, "batch", 4)
    rollouts = policy.sample(["abc", "defgh"], n=9, max_new_tokens=30, stop_ids=range(30))
    assert sum(rows) == 3 + 5 + sum(len(each.token_ids) - 1 for each in rollouts)
    assert len(rows) < sum(rows) / 3  # waiting sequences kept the batch nearly full


def test_weights_that_are_not_finite_are_reported(tiny_model):
    policy = Policy.load(tiny_model())
    with torch.no_grad():
        policy.parameters()[-1][0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        policy.sample(["x"], max_new_tokens=2, top_p=0.9)
