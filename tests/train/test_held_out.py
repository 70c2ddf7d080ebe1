"""What every trainer shares: the held-out split, the best model, stopping early and `on_step`."""

import json
import math
import os
import shutil
import signal
from statistics import fmean

import pytest
from transformers import AutoModelForCausalLM

import posttrain
from posttrain import UserError
from posttrain.data import Conversations, Dataset, Tokenized
from posttrain.runs import RunFolder
from posttrain.train.logger import RunLogger
from posttrain.train.offline import OfflineTrainer
from tests import tiny
from tests.forks import arguments
from tests.jobs import metrics, outcome

SCRIPTED = """
def by_step(completions, trainer_state, **kwargs):
    return [[0.2, 0.1, 0.5, 0.5, 0.4, 0.9, 0.3][trainer_state.global_step]] * len(completions)

def size_and_step(completions, size, trainer_state, **kwargs):
    return [each * (1 + trainer_state.global_step) for each in size]

def one(completions, **kwargs):
    return [1.0] * len(completions)
"""


def stored(folder):
    return [path.read_bytes() for path in folder.glob("*.safetensors")]


def best_step(run):
    return json.loads((run / "best" / "saved_by_posttrain.json").read_text())["step"]


@pytest.fixture
def scripted(jobs, monkeypatch):
    """An `sft` job whose held-out loss is best at step 2, until step 5."""
    losses = [3.0, 3.5, 2.0, 2.0, math.nan, 1.0, 4.0]
    monkeypatch.setattr(OfflineTrainer, "evaluate", lambda self: {"eval_loss": losses[self.steps_done]})
    shared = {"steps": 6, "eval_split": 0.2, "eval_every": 1, "schedule": "constant", "warmup_steps": 0}
    return lambda out, **changes: jobs.sft(out, **shared | changes)


def split(path, share, limit=None, check_rows=None):
    train, held_out, listed = Dataset(Conversations(str(path)), check_rows=check_rows).split(share, limit)
    sides = (Tokenized(each, lambda row: (row.instruction, [])) for each in (train, held_out))
    return *([prompt for at in range(len(side)) if (prompt := side[at])] for side in sides), listed


@pytest.mark.parametrize("check_rows", [None, 10])
def test_a_split_keeps_each_prompt_on_one_side(jsonl, check_rows):
    path = jsonl({"prompt": f"p{n % 100}", "completion": f"c{n}"} for n in range(200))
    train, held_out, listed = split(path, 0.1, check_rows=check_rows)
    assert len(held_out) in (20, 21) and held_out == [f"p{each.row % 100}" for each in listed]
    assert sorted(train) == sorted(2 * list({f"p{n}" for n in range(100)} - set(held_out)))
    assert split(path, 0.1, check_rows=check_rows)[2] == listed

    train, held_out, listed = split(path, 0.5, limit=3, check_rows=check_rows)
    assert held_out == [f"p{each.row % 100}" for each in listed if each.evaluated]
    assert len(held_out) == 3 and len(train) >= 194


def test_a_split_parses_only_the_rows_that_it_holds_out(jsonl, monkeypatch):
    path = jsonl({"prompt": f"p{n}", "completion": "c"} for n in range(3000))
    data, parsed = Dataset(Conversations(str(path)), check_rows=5), set()
    read = data.reader.layout.read
    monkeypatch.setattr(data.reader.layout, "read", lambda row: parsed.add(row.where) or read(row))
    _, _, listed = data.split(0.5, 20)
    assert len(parsed) <= 25 and max(each.row for each in listed) > 1500


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_split": 0.01}, "of the 21 rows of .* is no row at all"),
        ({"eval_split": 0.99}, "leaves none of the 21 rows"),
        ({"eval_split": 0.2, "eval_data": "x"}, "not both"),
        ({"keep_best": True}, "need --eval-data"),
        ({"patience": 2, "eval_every": 1}, "need --eval-data"),
        ({"patience": 2, "eval_split": 0.2}, "needs --eval-every"),
        ({"reward": "r.py:f"}, "needs one"),
        ({"reward": "r.py:f", "benchmark": "x", "reward_weight": [1, 2]}, "one --reward-weight for each"),
        ({"on_step": "print"}, "must be a function"),
    ],
)
def test_settings_that_cannot_work_are_refused(jobs, changes, message):
    with pytest.raises(UserError, match=message):
        posttrain.sft(**jobs.sft("run", **changes))
    assert not (jobs.folder / "run").exists()


def test_a_split_run_is_the_run_on_its_two_files(jobs):
    posttrain.sft(**jobs.sft("split", eval_split=0.2))
    held = {line["row"] for line in tiny.lines_of(jobs.folder / "split" / "held_out.jsonl")}
    rows = tiny.lines_of(jobs.pairs)
    files = {
        "data": jobs.write("train", [row for n, row in enumerate(rows) if n not in held]),
        "eval_data": jobs.write("test", [row for n, row in enumerate(rows) if n in held]),
    }
    posttrain.sft(**jobs.sft("files", **files))
    assert len(held) == 4 and outcome(jobs.folder / "split") == outcome(jobs.folder / "files")
    with pytest.raises(UserError, match=r"--eval-split was 0\.2 and is now 0\.3"):
        posttrain.sft(**jobs.sft("split", eval_split=0.3))


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}])
def test_patience_stops_a_run_whose_best_model_is_kept(jobs, scripted, changes, caplog):
    run, job = jobs.folder / "run", scripted("run", keep_best=True, **changes)
    result = posttrain.sft(**job, patience=2)
    assert (result.steps, result.stopped_by, result.best_step, result.best_value) == (4, "patience", 2, 2.0)
    assert "did not improve within --patience" in str(result) and "2.0000, at step 2" in str(result)
    assert posttrain.sft(**job, patience=2) == result
    assert not posttrain.report(run, out=jobs.folder / "report.html").notes

    posttrain.sft(**scripted("short", steps=2, **changes))
    assert stored(run / "best") == stored(jobs.folder / "short" / "model")
    caplog.clear()
    export = posttrain.export(run / "best", format="hf", out=jobs.folder / "exported")
    assert not export.notes and "logs end" not in caplog.text
    assert "for 2 steps" in (jobs.folder / "exported" / "README.md").read_text()

    result = posttrain.sft(**job, patience=3)
    assert (result.steps, result.stopped_by, result.best_step, best_step(run)) == (6, None, 5, 5)
    posttrain.sft(**scripted("unbroken", **changes))
    assert outcome(run) == outcome(jobs.folder / "unbroken")


def test_the_reward_leads_in_rl_and_best_is_judged_as_it_was_trained(jobs):
    (jobs.folder / "scripted.py").write_text(SCRIPTED)
    job = jobs.rl("run", steps=6, eval_split=0.3, eval_every=1, quant="w4a16", prompts_per_step=2)
    reward = f"{jobs.folder}/scripted.py:by_step"
    result = posttrain.rl(**job | {"reward": reward}, keep_best=True, patience=1)
    assert (result.steps, result.best_step, result.best_figure) == (1, 0, "eval_reward")
    assert AutoModelForCausalLM.from_pretrained(result.best_model)
    assert posttrain.eval(model=result.best_model, data=jobs.problems, max_new_tokens=2).quant == "w4a16"


@pytest.mark.parametrize("moment", ["save_checkpoint", "save_best"])
def test_best_is_right_after_a_kill(jobs, scripted, forks, moment):
    def work():
        save = getattr(RunLogger, moment)

        def dying(self, trainer, *rest):
            if trainer.steps_done == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            return save(self, trainer, *rest)

        setattr(RunLogger, moment, dying)
        posttrain.sft(**scripted("run", keep_best=True))

    assert forks.start(work).wait() == -signal.SIGKILL
    steps, best = (4, 2) if moment == "save_checkpoint" else (6, 5)
    assert posttrain.sft(**scripted("run", keep_best=True, steps=steps)).best_step == best
    posttrain.sft(**scripted("short", steps=best))
    assert stored(jobs.folder / "run" / "best") == stored(jobs.folder / "short" / "model")


def test_best_goes_with_a_step_that_was_lost_but_the_users_files_stay(jobs, scripted):
    run = jobs.folder / "run"
    posttrain.sft(**scripted("run", keep_best=True, steps=5))
    (run / "best" / "notes.txt").write_text("mine")
    next((run / "checkpoints").glob("step-000005-*")).write_bytes(b"damaged")
    assert posttrain.sft(**scripted("run", keep_best=True, steps=3)).best_step == best_step(run) == 2
    assert (run / "best" / "notes.txt").read_text() == "mine"


def test_a_folder_that_the_user_named_best_is_never_replaced(jobs, scripted):
    run = jobs.folder / "run"
    posttrain.sft(**scripted("run", steps=2))
    with pytest.raises(UserError, match="has no best/ model"):
        posttrain.Policy.load(run / "best")
    shutil.copytree(run / "model", run / "best")
    with pytest.raises(UserError, match="which this run did not write"):
        posttrain.sft(**scripted("run", keep_best=True))
    assert stored(run / "best") == stored(run / "model")


def test_two_sharded_processes_keep_the_best_and_stop_together(jobs, scripted, forks):
    shared = {"shard": True, "quant": "w8a16"}
    forks.finish(arguments("sft", **scripted("short", steps=2, **shared)))

    def work():
        on_step = (lambda line: line["step"] == 3) if os.environ["RANK"] == "0" else None
        result = posttrain.sft(**scripted("run", keep_best=True, **shared), on_step=on_step)
        assert (result.steps, result.stopped_by) == (3, "on_step")

    forks.finish(work)
    assert stored(jobs.folder / "run" / "best") == stored(jobs.folder / "short" / "model")


@pytest.mark.parametrize("command", ["rl", "sft"])
def test_on_step_sees_each_line_and_can_stop_or_break_the_run(jobs, command):
    train, seen, run = getattr(posttrain, command), [], jobs.folder / "run"
    job = getattr(jobs, command)("run", steps=4, eval_split=0.3)

    def stop_at_two(line):
        seen.append(dict(line))
        line.clear()
        return len(seen) == 2 or "no truth value"

    result = train(**job, on_step=stop_at_two)
    assert seen == tiny.lines_of(run / "metrics.jsonl")[1:]
    assert (result.steps, result.stopped_by) == (2, "on_step") and stored(run / "model")
    assert result.held_out if command == "rl" else result.eval_loss
    assert "on_step" not in RunFolder.stored_settings(run)
    with pytest.raises(ZeroDivisionError):
        train(**job, on_step=lambda _: 1 / 0)
    assert list((run / "checkpoints").glob("step-000003-*"))
    train(**job)
    train(**job | {"out": jobs.folder / "unbroken"})
    assert outcome(run) == outcome(jobs.folder / "unbroken")


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.7, 0.4, 0.1]),
        ("cosine", [0.5, 1, 0.775, 0.325, 0.1]),  # cos 60° is a half
    ],
)
def test_the_rate_of_rl_follows_its_schedule(jobs, schedule, shares):
    job = jobs.rl("run", warmup_steps=2, prompts_per_step=1, group_size=2, max_new_tokens=1)
    job |= {"reward": None} | ({} if schedule == "constant" else {"schedule": schedule})
    posttrain.rl(**job | {"steps": 3})
    posttrain.rl(**job | {"steps": 5})
    # Step 3 ended the shorter run. The later steps follow the curve of the longer one.
    shares = [*shares[:2], shares[-1], *shares[3:]]
    assert [line["lr"] for line in metrics(jobs.folder / "run")] == pytest.approx([1e-3 * s for s in shares])


def test_a_reward_scores_the_benchmark_of_sft(jobs):
    (file := jobs.folder / "scripted.py").write_text(SCRIPTED)
    sizes = [1, 2, 3, 6]
    job = jobs.sft("run", benchmark=jobs.write("open", [{"prompt": f"p{n}", "size": n} for n in sizes]))
    job |= {"reward": [f"{file}:size_and_step", f"{file}:one"], "reward_weight": [1, 10], "max_new_tokens": 2}
    posttrain.sft(**job | {"steps": 1})
    result = posttrain.sft(**job | {"steps": 2}, keep_best=True)
    assert (result.reward.before, result.reward.after) == (10 + fmean(sizes), 10 + 3 * fmean(sizes))
    assert 0 < result.reward.interval[0] < 6 < result.reward.interval[1]
    assert result.rewards == {"size_and_step": (3, 9), "one": (1, 1)}
    assert (result.benchmarks[0].accuracy, result.best_figure, result.best_step) == (None, "eval_reward", 2)
    assert "13.000 before, 19.000 after" in str(result)
    posttrain.report(job["out"], out=jobs.folder / "report.html")
    page = (jobs.folder / "report.html").read_text()
    assert "Held-out reward rose from 13.000 to 19.000" in page and "paired interval" in page
    with pytest.raises(UserError, match="--reward-weight was"):
        posttrain.sft(**job | {"reward_weight": [1, 1]})
