import gzip
import json

import numpy as np
import pytest

from posttrain import UserError
from posttrain.scaling.measurements import Query, read_measurements

CLEAN = "params,samples,loss\n5e8,1024,0.875\n5e8,2048,0.75\n7e9,1024,0.625\n7e9,2048,0.5\n"
POINTS = [(5e8, 1024, 0.875), (5e8, 2048, 0.75), (7e9, 1024, 0.625), (7e9, 2048, 0.5)]


def read(source, law="rl-data", **flags):
    return read_measurements(Query([str(source)], law, **flags))


def values(measurements):
    law, points = measurements.law, measurements.points
    return sorted(zip(*(points[role].round(6) for role in (*law.inputs, law.outcome)), strict=True))


@pytest.fixture
def file(tmp_path):
    def write(text, name="runs.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"```csv\n{CLEAN}```\n",
        "My runs\n\nSize;Samples;Loss\n0,5B;1.024;0,875\n500M;2.048;0,75\n7B;1.024;0,625\n7B;2.048;0,5\n",
        'Size (B),samples,accuracy\n0.5,"1,024",12.5%\n0.5,"2,048",25%\n7,"1,024",37.5%\n7,"2,048",50%\n',
        "params,samples,score\n5e8,1024,12.5\n5e8,2048,25\n7e9,1024,37.5\n7e9,2048,50\n",
        "size,1024,2048\n0.5B,0.875,0.75\n7B,0.625,0.5\n",
        "model,1024,2048\nQwen2.5-0.5B,0.875,0.75\nQwen2.5-7B,0.625,0.5\n",
        "samples,Qwen2.5-0.5B,7B\n1024,0.875,0.625\n2048,0.75,0.5\n",
    ],
)
def test_one_table_in_many_spellings(file, text):
    assert values(read(file(text))) == POINTS


def test_rows_that_cannot_be_used_are_each_reported(file, caplog):
    path = file(CLEAN + "7e9,0,0.9\n7e9,4096,\n-1,4096,0.4\n7e9,8192,0\n")
    measurements = read(path)
    assert values(measurements) == POINTS
    assert sorted((row.where, row.reason) for row in measurements.rejected) == [
        (f"{path} line 6", "samples is zero"),
        (f"{path} line 7", "loss is missing"),
        (f"{path} line 8", "params is negative"),
        (f"{path} line 9", "loss is zero"),
    ]
    assert f"Left out 1 row where loss is missing: {path} line 7." in caplog.messages


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (CLEAN + "big,1,0.5\n", {}, "runs.csv line 6, params: 'big' is not a number"),
        ("samples,loss\n1,0.5\n", {}, "no column for params.*--set params=7B"),
        (CLEAN, {"column": ["loss=los"]}, "no column 'los'. The nearest is 'loss'"),
        (CLEAN, {"column": ["lost=loss"]}, "write ROLE=NAME"),
        (CLEAN, {"constants": ["params=-1"]}, "above 0"),
        (CLEAN, {"constants": ["other.log:params=1B"]}, "no run has 'other.log' in its name"),
        (CLEAN, {"where": ["params"]}, "a name, a comparison and a value"),
        (CLEAN, {"where": ["params>1T"]}, "No row meets --where"),
        (CLEAN, {"group": "family"}, "no column 'family'"),
        ("params,samples,a_val_loss,b_val_loss\n1,1,1,1\n", {}, "could both be the loss"),
        ("params,samples,score\n1B,1,0.4\n1B,2,45\n1B,3,0.5\n", {}, "line 3: score is 45, but most are"),
        ("params,samples,reward\n1B,1,0.5\n1B,2,2.5\n", {}, "not the accuracy that rl-data needs"),
    ],
)
def test_faults_are_named(file, text, flags, message):
    with pytest.raises(UserError, match=message):
        read(file(text), **flags)


def test_rows_are_picked_by_role_or_by_any_column(file):
    path = file("params,samples,loss,kind\n1B,1,0.9,base\n1.99B,1,0.8,base\n2B,1,0.7,chat\n")
    assert values(read(path, where=["params>=2B", "kind=base"])) == [(1.99e9, 1, 0.8)]


def test_fractions_and_percentages_may_be_mixed(file):
    sources = [str(file("flops,score\n1,0.25\n", "a.csv")), str(file("flops,score\n2,50\n", "b.csv"))]
    assert values(read_measurements(Query(sources, "rl-sigmoid"))) == [(1, 0.25), (2, 0.5)]


def test_base_scores_are_numeric_columns_named_so_or_given(file):
    path = file("params,sft_tokens,score,base_model,base_logic,MMLU\n1B,1M,0.5,opt-125,40,0.3\n")
    measurements = read(path, "mllm-open-model", column=["base_facts=MMLU"])
    assert measurements.law.inputs == ("params", "base_facts", "base_logic", "sft_tokens")
    assert values(measurements) == [(1e9, 0.3, 0.4, 1e6, 0.5)]


def test_a_sweep_gives_the_evaluations_of_all_its_runs(tmp_path, write_run, rl_loss, caplog):
    write_run(tmp_path / "jobs" / "a", 10**9, labels={"kind": "base"})
    running = write_run(tmp_path / "jobs" / "b", 2 * 10**9, labels={"kind": "chat"})
    with (running / "metrics.jsonl").open("a") as log:
        log.write('{"step": 41, "rew')
    (write_run(tmp_path / "jobs" / "failed", 10**9) / "metrics.jsonl").write_text("")

    measurements = read(tmp_path, group="kind")
    expected = [
        (size, 64 * step, rl_loss(size, 64 * step)) for size in (1e9, 2e9) for step in range(5, 41, 5)
    ]
    assert np.allclose(values(measurements), expected, atol=1e-6)
    assert measurements.groups.tolist() == ["base"] * 8 + ["chat"] * 8
    assert [row.reason for row in measurements.rejected] == ["training had not begun"] * 2
    assert "Left out" not in caplog.text
    assert "the last line is unfinished" in caplog.text
    assert "failed has recorded no step" in caplog.text
    assert set(read(tmp_path, group="lr").groups) == {"1e-05"}


def test_a_damaged_line_within_a_run_is_named(tmp_path, write_run):
    metrics = write_run(tmp_path / "run", 10**9) / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"step": 3,', '"step" 3,'))
    with pytest.raises(UserError, match=r"metrics\.jsonl line 4"):
        read(metrics.parent)


@pytest.mark.parametrize("damaged", [10**400, float("nan")], ids=["huge", "nan"])
def test_a_damaged_time_does_not_spoil_the_later_totals(file, damaged):
    lines = [{"step": at, "reward": 0.5, "seconds": took} for at, took in enumerate([2, damaged, 3], 1)]
    run = file("\n".join(map(json.dumps, lines)), "run/metrics.jsonl")
    assert read(run, "rl-sigmoid").points["seconds"].tolist() == [2, 2, 5]


def test_a_fine_tuning_run_gives_its_held_out_loss_and_its_labels(file):
    lines = [{"step": step, "loss": 9, "params": 1e8, "tokens_seen": 100 * step} for step in (1, 2, 3)]
    lines[1] |= {"eval_loss": 2.0, "eval_accuracy": 0.25}
    folder = file("\n".join(map(json.dumps, lines)), "run/metrics.jsonl").parent
    file('{"pretrain_tokens": "2T"}', "run/labels.json")
    assert values(read(folder, "fine-tuning")) == [(1e8, 200, 2)]
    assert values(read(folder, "loss-to-score")) == [(2, 0.25)]
    assert values(read(folder, "mllm-known-data")) == [(1e8, 2e12, 200, 0.25)]


def test_the_last_checkpoint_of_a_trl_run_is_read_and_its_objective_is_not_the_loss(file, tmp_path):
    history = [{"step": 1, "loss": 0.01, "reward": 0.25}, {"step": 2, "loss": 0.02, "reward": 0.5}]
    for step in (1, 2):
        state = {"global_step": step, "log_history": history[:step], "stateful_callbacks": {}}
        file(json.dumps(state, indent=2), f"qwen-3B/checkpoint-{step}/trainer_state.json")
    assert values(read(tmp_path, constants=["samples_per_step=16"])) == [(3e9, 16, 0.75), (3e9, 32, 0.5)]


def test_a_verl_log_among_other_output_and_after_a_restart(file, caplog):
    line = (
        "\x1b[36m(main_task pid=7)\x1b[0m step:{} - critic/score/mean:0.1 - val-core/gsm8k/reward/mean@1:{}\n"
    )
    text = (
        "Loading\n"
        + line.format(1, 0.25)
        + line.format(2, 0.3)
        + "Killed\n"
        + line.format(2, "np.float64(0.5)")
    )
    constants = ["params=1B", "samples_per_step=10", "tokens_per_sample=100"]
    assert values(read(file(text, "job.out"), "rl-compute", constants=constants)) == [
        (1e9, 6e12, 0.75),
        (1e9, 12e12, 0.5),
    ]
    assert "logged twice" in caplog.text


VERL = "step:1 - critic/score/mean:0.25 - lr:1e-06\n"


@pytest.mark.parametrize(
    "more",
    [
        b"step:2 - critic/score/mean:0.5Training Progress: 5%\n",
        b"step:2 - critic/score/mean:tensor(0.5) - timing_s/step:7 - lr:0\n",
        b"step:0 - lr:0(pid=7) step:2 - critic/score/mean:5e-1\n",
        "█ 5%".encode() + b"\xe2\x96\rstep:2 - critic/score/mean:0.5\r\n",
        b"step:" + b"9" * 5000 + b" - lr:0\nstep:2 - critic/score/mean:0.5\n",
    ],
    ids=["glued", "wrapped", "two in a line", "half a character", "endless step"],
)
def test_a_verl_log_that_other_processes_wrote_into(tmp_path, more):
    (tmp_path / "job.log").write_bytes(VERL.encode() + more)
    assert values(read(tmp_path / "job.log", "rl-sigmoid")) == [(1, 0.25), (2, 0.5)]


def test_a_number_that_a_kill_cut_short_is_not_read(file, caplog):
    path = file(VERL + "step:2 - critic/score/mean:0.", "job.log")
    assert values(read(path, "rl-sigmoid")) == [(1, 0.25)]
    assert "job.log line 2 has no line end" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "Step,a - b - eval/accuracy,a - b - _step,a - b - _step__MIN\n1,0.25,1,1\n2,0.5,2,2\n",
        "Wall time,Step,Value\n1.5,1,0.25\n2.5,2,0.5\n",
    ],
    ids=["wandb", "tensorboard"],
)
def test_a_chart_as_its_tracker_downloads_it(file, text):
    assert values(read(file(text), "rl-sigmoid")) == [(1, 0.25), (2, 0.5)]


def test_a_loss_with_a_decimal_comma_settles_how_the_counts_are_read(file):
    path = file("params (B);tokens;loss\n1,500;2.048;2,125\n")
    assert values(read(path, "chinchilla")) == [(1.5e9, 2048, 2.125)]


@pytest.mark.parametrize(
    ("text", "size", "tokens"),
    [
        ('params,tokens,loss,gpus\n1.125B,"2,048",2.5,"0,1"\n', 1.125e9, 2048),
        ('params (M),tokens,loss,score\n"1,125",2.048,2.5,"0,1"\n', 1.125e9, 2.048),
        ("params;tokens;loss\n1.125B;2.048;2,5\n", 1.125e9, 2048),
        ("params;tokens;loss\n1,125B;2.048,5;2,5\n", 1.125e9, 2048.5),
        ("params (B);tokens;loss\n1.125;2,048;2,5\n0.5;1,024.5;3\n", 1.125e9, 2048),
        ("params;tokens;loss\n1,125B;2,048;2.5\n0,5B;1;3\n", 1.125e9, 2048),
    ],
)
def test_a_column_has_its_own_number_format(file, text, size, tokens):
    assert values(read(file(text), "chinchilla"))[-1] == (size, tokens, 2.5)


def test_whole_percentages_leave_the_format_to_the_other_inputs(file):
    assert values(read(file("params;samples;score\n0,5B;1.024;25\n"))) == [(5e8, 1024, 0.75)]


def test_a_size_that_could_be_read_both_ways_is_warned_of(file, caplog):
    read(file("params;tokens;loss\n1.125B;2;2,5\n"), "chinchilla")
    assert "'1.125B' could be meant either way, and is read as a decimal mark" in caplog.text


@pytest.mark.parametrize("name", ["qwen-7B.jsonl", "qwen-7B/metrics.jsonl"])
def test_the_file_logger_of_verl(file, name, caplog):
    held_out = "val-core/openai/gsm8k/acc/mean@1"
    records = [
        (0, {held_out: 0.125}),
        (1, {"critic/score/mean": 0.25, "actor/pg_loss": 0.01}),
        (2, {"critic/score/mean": 0.375}),
        (2, {held_out: 0.75}),
    ]
    lines = [json.dumps({"step": step, "data": data}) for step, data in records]
    path = file("\n".join([*lines, '{"step": 3, "da']), name)
    assert values(read(path)) == [(7e9, 2, 0.25)]
    assert "unfinished" in caplog.text and "twice" not in caplog.text
    for column in ("critic/score/mean", "data.critic/score/mean"):
        assert values(read(path, column=[f"score={column}"])) == [(7e9, 1, 0.75), (7e9, 2, 0.625)]


def test_a_value_that_is_set_twice_is_warned_of(file, caplog):
    path = file("samples,loss\n1,0.5\n")
    assert values(read(path, constants=["params=1B", "params=2B"])) == [(2e9, 1, 0.5)]
    assert "--set gives params 2 values. The last is used: 2e+09." in caplog.messages


def test_a_trainer_that_has_logged_nothing(file):
    with pytest.raises(UserError, match="holds no measurements yet"):
        read(file('{"epoch": 0, "log_history": []}', "trainer_state.json"))


def test_a_wandb_export_holds_several_runs_of_different_lengths(file, caplog):
    path = file(
        '"Step","small - eval/accuracy","small - eval/accuracy__MIN","large - eval/accuracy"\n'
        '"1","0.25","0","0.5"\n"2","0.5","0",""\n'
    )
    measurements = read(path, constants=["small:params=1B", "large:params=7B"])
    assert values(measurements) == [(1e9, 1, 0.75), (1e9, 2, 0.5), (7e9, 1, 0.5)]
    assert not measurements.rejected
    assert "Steps stand in for samples" in caplog.text
    with pytest.raises(UserError, match="Some sources count samples, and others only steps"):
        read(path, constants=["params=1B", "small:samples_per_step=8"])


def test_a_compressed_log_that_was_cut_short(tmp_path):
    (tmp_path / "job.log.gz").write_bytes(gzip.compress(b"step:1 - critic/score/mean:0.1\n" * 500)[:-20])
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "job.log.gz")


def test_tensorboard_events(tmp_path, caplog):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    for run, new_style in (("qwen-1B", False), ("qwen-7B", True)):
        with SummaryWriter(str(tmp_path / run)) as writer:
            writer.add_text("args", "not a number")
            writer.add_scalar("train/loss", 3.0, 1)
            writer.add_scalar("eval/loss", 2.5, 2, new_style=new_style)
            writer.add_scalar("train/num_input_tokens_seen", 4096, 2)
    assert values(read(tmp_path, "chinchilla")) == [(1e9, 4096, 2.5), (7e9, 4096, 2.5)]
    assert not caplog.messages
    [events] = (tmp_path / "qwen-1B").iterdir()
    events.write_bytes(events.read_bytes()[:-5])
    assert values(read(events, "fine-tuning")) == [(1e9, 2, 2.5)]
    assert "damaged or unfinished after step 2" in caplog.text
    (tmp_path / "events.out.tfevents.1").write_bytes(b"not events at all, but long enough")
    with pytest.raises(UserError, match="holds no TensorBoard events"):
        read(tmp_path / "events.out.tfevents.1")


@pytest.mark.parametrize(
    ("name", "law", "count", "point"),
    [
        ("trl_grpo_trainer_state.json", "rl-sigmoid", 250, (250, 1.333333)),
        ("verl_console.log", "rl-sigmoid", 43, (19, 0.176)),
        ("wandb_export.csv", "fine-tuning", 1176, (1e8, 385, 3.284911)),
    ],
)
def test_real_logs(shared_data, name, law, count, point):
    found = values(read(shared_data / "logs" / name, law, constants=["params=100M"]))
    assert len(found) == count
    assert point in found


@pytest.mark.parametrize(
    ("name", "text"), [("runs.csv", "step,Łódź\n1,0.25\n"), ("job.log", "step:1 - Łódź:0.25 - lr:0\n")]
)
def test_a_named_encoding_is_used(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="cp1250")
    found = read(tmp_path / name, "rl-sigmoid", column=["score=Łódź"], encoding="cp1250")
    assert values(found) == [(1, 0.25)]


def test_a_total_row_is_left_out_but_a_run_of_that_name_is_not(file, caplog):
    table = "model,params,samples,loss\na,5e8,1024,0.875\n{},5e8,2048,0.75\nTotal,1e9,3072,1.625\n"
    assert values(read(file(table.format("a")))) == POINTS[:2]
    assert "'Total' marks a summary" in caplog.text and "line 4" in caplog.text
    assert len(read(file(table.format("Total"))).points) == 3
