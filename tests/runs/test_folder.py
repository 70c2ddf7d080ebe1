import json
import shutil
import tomllib

import pytest
import torch

from posttrain.config.base import Settings
from posttrain.core.errors import UserError
from posttrain.runs import RunFolder, resolve_model
from tests.jobs import full_disk


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def open_run(out, data="abc", **changes):
    settings = {"out": out, "lr": 0.1, "steps": 3, "stop": ("\n", '"'), "limit": None} | changes
    return RunFolder.open(out, settings, {"data": data}, may_change={"steps"})


def train(out, steps=3, finish=False):
    with open_run(out, steps=steps) as run:
        checkpoint = run.resume()
        for step in range(checkpoint.step + 1 if checkpoint else 1, steps + 1):
            run.record({"step": step}, [{"response": "a"}, {"response": "b"}])
            run.save_checkpoint(step, {"weight": torch.full((64,), float(step))}, {"seen": 2 * step})
        if finish:
            with run.replacing_model() as folder:
                (folder / "weights").write_text(str(steps))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints(out):
    return sorted((out / "checkpoints").iterdir())


def steps_in(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


def test_config_toml_reruns_the_job(out):
    class Job(Settings):
        out: str
        stop: tuple[str, ...] = ()
        limit: int | None = None

    job = Job(out=out, stop=["\n", "\\n", "é\r\n'\""])
    with RunFolder.open(out, job.model_dump(), {}):
        assert Job(config=out / "config.toml").model_dump() == job.model_dump()


def test_logs_are_strict_json_and_samples_get_their_step(out):
    with open_run(out) as run:
        run.record({"step": 1, "loss": torch.tensor(float("nan"))}, [{"response": "a\u2028\ud83d"}])
        assert run.metrics() == [{"step": 1, "loss": None}]
    assert (out / "samples.jsonl").read_text() == '{"step": 1, "response": "a\\u2028\\ud83d"}\n'


def test_a_second_command_is_refused_until_the_first_ends(out):
    with open_run(out), pytest.raises(UserError, match="Another command is using"), open_run(out):
        pass
    train(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.2}, "--lr was 0.1 and is now 0.2"),
        ({"limit": 5}, "--limit was unset and is now 5"),
        ({"data": "xyz"}, "fingerprint of data was 'abc' and is now 'xyz'"),
    ],
)
def test_a_different_run_is_refused_by_name_and_untouched(out, change, message):
    train(out)
    before = contents(out)
    with pytest.raises(UserError, match=message), open_run(out, **change):
        pass
    assert contents(out) == before


def test_editing_config_toml_does_not_hide_a_change(out):
    train(out)
    (out / "config.toml").write_text((out / "config.toml").read_text().replace("0.1", "0.2"))
    with pytest.raises(UserError, match="--lr was"), open_run(out, lr=0.2):
        pass


def test_a_moved_run_continues_with_more_steps(out, tmp_path):
    train(out, finish=True)
    moved = out.rename(tmp_path / "moved")
    train(moved, steps=5, finish=True)
    assert steps_in(moved / "metrics.jsonl") == [1, 2, 3, 4, 5]
    assert tomllib.loads((moved / "config.toml").read_text())["steps"] == 5
    assert RunFolder.stored_settings(moved)["steps"] == 5
    assert [path.name[:11] for path in checkpoints(moved)] == ["step-000004", "step-000005"]
    assert (moved / "model" / "weights").read_text() == "5"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.toml", "mine = 1", "not empty and holds no run"),
        ("posttrain.json", '{"format": 99}', "newer posttrain"),
        ("posttrain.json", '{"format": 1, "settings": []}', "is damaged"),
        ("posttrain.json", "", "is damaged"),
    ],
)
def test_a_folder_that_is_not_ours_is_untouched(out, name, text, message):
    out.mkdir()
    (out / name).write_text(text)
    with pytest.raises(UserError, match=message), open_run(out):
        pass
    assert contents(out) == {out / name: text.encode()}


def test_a_file_in_the_way_is_named(out):
    out.write_text("")
    with pytest.raises(UserError, match="is a file"), open_run(out):
        pass
    with pytest.raises(UserError, match="Cannot create --out"), open_run(out / "below"):
        pass


def test_a_start_that_recorded_nothing_does_not_block_the_corrected_command(out):
    with pytest.raises(UserError, match="unknown model"), open_run(out, model="typo"):
        raise UserError("unknown model")
    assert RunFolder.stored_settings(out) == {}
    with open_run(out, model="right") as run:
        assert run.resume() is None
    assert tomllib.loads((out / "config.toml").read_text())["model"] == "right"


def test_tensors_and_state_come_back_exactly(out):
    saved = {
        "weight": torch.nn.Parameter(torch.randn(3, 5)),
        "transposed": torch.randn(3, 5).T,
        "count": torch.tensor(7),
    }
    state = {"order": [2, 0, 1], "best": -float("inf"), "seed": 2**70}
    with open_run(out) as run:
        run.save_checkpoint(4, saved, {})
        run.save_checkpoint(4, saved, state)
        checkpoint = run.resume()
    fresh = dict(zip(saved, checkpoint.read(saved), strict=True))
    assert (checkpoint.step, checkpoint.state, len(checkpoints(out))) == (4, state, 1)
    torch.testing.assert_close(fresh, saved, rtol=0, atol=0)

    with pytest.raises(UserError, match=r"weight is \(3, 5\) there and \(2, 3, 5\) here"):
        checkpoint.require_fit(fresh | {"weight": torch.zeros(2, 3, 5)})
    with pytest.raises(UserError, match=r"count is \(\) there and absent here"):
        checkpoint.require_fit({name: fresh[name] for name in ("weight", "transposed")})


@pytest.mark.parametrize(
    "damage",
    [lambda raw: raw[:-9], lambda raw: raw[:-1] + b"\1", lambda raw: raw.replace(b"seen", b"sean")],
    ids=["cut short", "weight changed", "state changed"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(out, damage, caplog):
    train(out)
    newest = checkpoints(out)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    with open_run(out) as run:
        before = contents(out)
        assert run.latest().step == 2 and run.resume().state == {"seen": 4}
        assert run.metrics() == [{"step": 1}, {"step": 2}]
        assert contents(out) == before  # the command may yet be refused
        run.write_rows("rejected.jsonl", [])
    assert f"{newest} is damaged" in caplog.text
    assert not newest.exists()
    assert steps_in(out / "metrics.jsonl") == [1, 2]
    assert steps_in(out / "samples.jsonl") == [1, 1, 2, 2]


@pytest.mark.parametrize("ending", [b'\n{"step": 4}\n{"step": 5, "rew', b"\n\0\0\0\0\n", b"", b"\r\n\r\n"])
def test_whatever_follows_the_checkpoint_is_cut_from_the_logs(out, ending):
    train(out)
    for log in (out / "metrics.jsonl", out / "samples.jsonl"):
        log.write_bytes(log.read_bytes().rstrip() + ending)
    train(out, steps=4)
    assert steps_in(out / "metrics.jsonl") == [1, 2, 3, 4]
    assert steps_in(out / "samples.jsonl") == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_damaged_line_before_the_checkpoint_is_named(out):
    train(out)
    (out / "metrics.jsonl").write_text('{"step": 1}\n{"ste\n{"step": 3}\n')
    with pytest.raises(UserError, match=r"metrics.jsonl, line 2"), open_run(out) as run:
        run.resume()


def test_an_unfinished_run_with_no_checkpoint_starts_again(out, caplog):
    with open_run(out) as run:
        run.record({"step": 0}, [{"response": "a"}])
    train(out, steps=1)
    assert steps_in(out / "metrics.jsonl") == [1]
    assert "starts again" in caplog.text


@pytest.mark.parametrize("deleted", [["checkpoints"], ["checkpoints", "model"]])
def test_a_finished_run_with_no_checkpoint_is_refused_and_untouched(out, deleted):
    train(out, finish=True)
    for name in deleted:
        shutil.rmtree(out / name)
    before = contents(out)
    with pytest.raises(UserError, match="finished run"):
        train(out, steps=9)
    assert contents(out) == before


def test_a_full_disk_leaves_the_earlier_checkpoint_and_model_whole(out):
    train(out, finish=True)
    with open_run(out) as run:
        with pytest.raises(UserError, match=r"checkpoint of step 4.*Free some space"), full_disk(4096):
            run.save_checkpoint(4, {"weight": torch.zeros(4096)}, {})
        with pytest.raises(UserError, match="the model"), full_disk(4096), run.replacing_model() as folder:
            (folder / "weights").write_text("x" * 8192)
        assert run.resume().step == 3
    assert (out / "model" / "weights").read_text() == "3"
    assert not list(out.rglob("*partial*"))


def test_a_checkpoint_is_as_readable_as_the_other_files(out):
    train(out)
    assert checkpoints(out)[0].stat().st_mode == (out / "config.toml").stat().st_mode


def test_a_run_folder_stands_for_its_model(out, tmp_path):
    assert resolve_model("org/name") == "org/name"
    assert resolve_model(tmp_path) == str(tmp_path)
    train(out)
    with pytest.raises(UserError, match="no model/"):
        resolve_model(out)
    train(out, finish=True)
    assert resolve_model(out) == str(out / "model")


def test_another_command_may_take_a_folder_in_which_nothing_was_recorded(out):
    with open_run(out):
        pass
    with RunFolder.open(out, {}, {}, command="sft") as run:
        run.record({"step": 1})
    with pytest.raises(UserError, match="made by `posttrain sft`"), open_run(out):
        pass
