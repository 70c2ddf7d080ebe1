"""RL and evaluation with tools, through the commands."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import posttrain
from posttrain import UserError
from posttrain.evaluation.samples import draw_samples
from posttrain.train.rl import RLTrainer
from posttrain.train.settings import RLSettings
from tests import jobs, tiny
from tests.forks import arguments, forks, wait_until  # noqa: F401 (a fixture)


@pytest.fixture
def job(tiny_agent, jsonl, tmp_path):
    """The code is given as objects, which spares each run the start of a worker."""
    tools, counter = (runpy.run_path(f"{tiny_agent}/{name}.py") for name in ("tools", "counter"))
    return {
        "model": tiny_agent,
        "data": jsonl([{"prompt": f"Go {n}"} for n in range(6)]),
        "out": tmp_path / "run",
        "tools": [tools["double"], tools["negate"]],
        "reward": counter["calls"],
        **{"steps": 2, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 60, "lr": 1e-3},
    }


@pytest.fixture
def in_files(job, tiny_agent):
    return job | {"tools": f"{tiny_agent}/tools.py", "reward": f"{tiny_agent}/counter.py:calls"}


def samples_of(run):
    return tiny.lines_of(Path(run, "samples.jsonl"))


@pytest.mark.parametrize(
    "changes",
    [
        *({"quant": quant} for quant in ("w8a16", "w4a16", "w8a8", "w4a8", "none")),
        {"lora_rank": 2, "top_k": 200},
    ],
    ids=str,
)
def test_there_is_no_mismatch_across_turns(job, changes):
    # Without kept activations the learner recomputes every token, the later turns' too.
    posttrain.rl(**job | changes, keep_activations=False)
    for line in jobs.metrics(job["out"]):
        assert line["mismatch_max"] == 0 and line["mismatch_tokens"] > 0 and line["grad_norm"] > 0
        assert line["turns"] > 1 and line["tool_calls"] > 0


def test_each_call_gets_its_result_and_is_counted(job):
    posttrain.rl(**job, max_turns=3)
    answered = 0
    for sample in samples_of(job["out"]):
        messages = sample["messages"]
        assert messages[0] == {"role": "user", "content": sample["prompt"]}
        assert sum(each["role"] == "assistant" for each in messages) <= 3
        for at, message in enumerate(messages[:-1]):
            calls = [each["function"] for each in message.get("tool_calls", ())]
            for call, result in zip(calls, messages[at + 1 :], strict=False):
                expected = {"double": 2, "negate": -1}[call["name"]] * call["arguments"]["n"]
                assert result == {"role": "tool", "name": call["name"], "content": str(expected)}
                answered += 1
    assert 0 < answered <= sum(line["tool_calls"] for line in jobs.metrics(job["out"]))


@pytest.mark.parametrize("keeps", [0, 2000])
def test_the_gradient_is_that_of_transformers_on_the_drawn_tokens_alone(job, tiny_agent, keeps):
    settings = job | {"tools": f"{tiny_agent}/tools.py", "reward": f"{tiny_agent}/counter.py:calls"}
    trainer = tiny.loaded(RLTrainer(RLSettings(**settings, quant="none")))
    policy, task = trainer.policy, trainer.task
    with trainer.cleanup, policy.keeping_activations(keeps):
        rollouts = [s.rollout for s in draw_samples(policy, task.problems[:2], task.sampling(4), task.agent)]
        assert all(map(policy.has_activations, rollouts)) == bool(keeps)
        policy.backward(rollouts)
    assert any(0 in (each.mask or b"") for each in rollouts)
    plain = tiny.plain(tiny_agent)
    for each in rollouts:
        mask = torch.tensor(list(each.mask or b"\1" * len(each.token_ids)))
        (-(tiny.plain_logprobs(plain, each) * mask).sum()).backward()
    ours, theirs = tiny.flat_gradient(policy.parameters()), tiny.flat_gradient(plain.parameters())
    assert tiny.relative_error(ours, theirs) < 1e-4


def test_a_rollout_does_not_depend_on_how_long_a_tool_took(job, tmp_path, monkeypatch):
    posttrain.rl(**job)
    monkeypatch.setenv("TOOL_DELAY", "0.02")
    posttrain.rl(**job | {"out": tmp_path / "slow"})
    assert jobs.outcome(tmp_path / "slow") == jobs.outcome(job["out"])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(in_files, tmp_path, forks):  # noqa: F811
    settings = in_files | {"steps": 8, "checkpoint_every": 1}
    assert forks.start(arguments("rl", **settings | {"out": tmp_path / "unbroken"})).wait() == 0
    killed, log = (
        forks.start(arguments("rl", **settings), {"TOOL_DELAY": "0.05"}),
        tmp_path / "run/metrics.jsonl",
    )
    wait_until(lambda: log.exists() and log.read_text().count("\n") >= 2)
    killed.kill()
    assert log.read_text().count("\n") < 8
    assert forks.start(arguments("rl", **settings)).wait() == 0
    assert jobs.outcome(tmp_path / "run") == jobs.outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_two_processes_draw_the_same_conversations_with_no_mismatch(in_files, tiny_agent, tmp_path, forks):  # noqa: F811
    settings = in_files | {"environment": f"{tiny_agent}/counter.py:Counter", "keep_activations": False}
    settings |= {"tools": f"{tiny_agent}/tools.py:negate", "prompts_per_step": 3}
    assert forks.start(arguments("rl", **settings | {"out": tmp_path / "one", "steps": 1})).wait() == 0
    forks.finish(arguments("rl", **settings))
    assert samples_of(tmp_path / "run")[:12] == samples_of(tmp_path / "one")
    assert [line["mismatch_max"] for line in jobs.metrics(tmp_path / "run")] == [0, 0]


def test_an_environment_sets_the_task_and_rewards_it_with_no_data(job, tiny_agent):
    code = runpy.run_path(f"{tiny_agent}/counter.py")
    settings = {name: value for name, value in job.items() if name not in ("data", "tools")}
    posttrain.rl(**settings | {"environment": code["Counter"], "reward": code["goal"]})
    samples = samples_of(job["out"])
    for each in samples:
        assert each["prompt"] == f"Reach {each['rewards']['goal']:.0f}."
        totals = [int(m["content"]) for m in each["messages"] if m.get("name") == "double"]
        if each["finish_reason"] == "stop":
            assert each["rewards"]["Counter"] == pytest.approx(max(totals, default=0) / 100)
        assert each["reward"] == pytest.approx(sum(each["rewards"].values()))
    groups = [{each["prompt"] for each in samples[at : at + 4]} for at in range(0, 16, 4)]
    assert {*map(len, groups)} == {1} and len(set().union(*groups)) > 1
    assert all(line["tool_failures_by_kind"]["unknown"] for line in jobs.metrics(job["out"]))


def test_changed_tools_do_not_resume(job):
    posttrain.rl(**job | {"steps": 1})
    with pytest.raises(UserError, match="--tools"):
        posttrain.rl(**job | {"tools": job["tools"][:1]})


def test_a_template_without_tools_is_refused(job, tiny_model):
    with pytest.raises(UserError, match="does not show tools"):
        posttrain.rl(**job | {"model": tiny_model(chat=True)})


def test_eval_and_the_report_show_the_conversations(job, tmp_path):
    posttrain.rl(**job)
    given = {name: job[name] for name in ("data", "tools", "reward", "max_new_tokens")}
    result = posttrain.eval(model=job["out"], **given, samples=2, responses=tmp_path / "responses.jsonl")
    lines = tiny.lines_of(tmp_path / "responses.jsonl")
    turns = [sum(m["role"] == "assistant" for m in each["messages"]) for each in lines]
    assert result.turns == pytest.approx(sum(turns) / 12) and result.turns > 1

    posttrain.report(job["out"], out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    data = json.loads(page.split('id="sample-data" type="application/json">')[1].split("</script>")[0])
    for shown, logged in zip(data["samples"], samples_of(job["out"]), strict=True):
        assert [who.split(":")[0] for who, _ in shown["turns"]] == [m["role"] for m in logged["messages"][1:]]
    assert "Turns in a rollout" in page and "Tool calls that failed" in page
