import inspect
from pathlib import Path
from typing import Literal

import pytest
from pydantic import Field, ValidationError, model_validator

from posttrain.config.base import Settings, command
from posttrain.core.errors import UserError


class Job(Settings):
    model: str
    """A Hub id or a folder."""
    group_size: int = Field(default=8, ge=2)
    lr: float = 1e-5
    limit: int | None = None
    quant: Literal["w8a16", "none"] = "w8a16"
    stop: tuple[str, ...] = ()
    shuffle: bool = True

    @model_validator(mode="after")
    def _limit_holds_a_group(self):
        if self.limit is not None and self.limit < self.group_size:
            raise ValueError("--limit must be at least --group-size.")
        return self


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "job.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_explicit_values_win_over_the_file_even_when_they_equal_the_default(config):
    job = Job(config=config('model = "m"\ngroup-size = 4\nlr = 0.5'), group_size=8)
    assert (job.model, job.group_size, job.lr) == ("m", 8, 0.5)
    assert job.model_fields_set == {"config", "model", "group_size", "lr"}
    assert "config" not in job.model_dump()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows_reads_the_same(config, encoding):
    text = 'model = "modèle"\r\nstop = """a\r\nb"""\r\n'
    bom = "\ufeff" if encoding == "utf-16-be" else ""
    job = Job(config=config((bom + text).encode(encoding)))
    assert (job.model, job.stop) == ("modèle", ("a\nb",))


def test_a_path_is_text_and_a_lone_text_is_a_tuple():
    job = Job(model=Path("some/folder"), stop="Question:")
    assert (job.model, job.stop) == ("some/folder", ("Question:",))


def test_settings_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Job(model="m").lr = 1.0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"groupsize": 4}, "Unknown setting 'groupsize'.*'group_size'"),
        ({"group_size": 1}, "--group-size 1: should be greater than or equal to 2"),
        ({"group_size": "many"}, "--group-size 'many': should be a valid integer"),
        ({"group_size": 2.5}, "--group-size 2.5"),
        ({"lr": True}, "--lr needs a value"),
        ({"lr": "nan"}, "--lr 'nan': should be a finite number"),
        ({"lr": float("inf")}, "--lr inf: should be a finite number"),
        ({"quant": "int8"}, "--quant 'int8': should be 'w8a16' or 'none'"),
        ({"stop": ["a", 3]}, "--stop 3: should be a valid string"),
        ({"stop": ["\udcff"]}, "--stop.*not valid text"),
        ({"limit": 3}, "^--limit must be at least --group-size.$"),
        ({"config": 3}, "--config: expected the path"),
        ({"config": "absent.toml"}, "absent.toml: No such file"),
    ],
)
def test_a_bad_value_names_its_flag(given, message):
    with pytest.raises(UserError, match=message):
        Job(model="m", **given)


def test_every_fault_is_reported_at_once():
    with pytest.raises(UserError, match=r"--model is required. A Hub id or a folder.\n--lr 'x'"):
        Job(lr="x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr = nan", r"--lr nan \(in .*job.toml\)"),
        ("grup-size = 4", "'grup-size' in .*job.toml.*--group-size"),
        ("group-size = 4\ngroup_size = 4", "set twice"),
        ("[rl]\nlr = 1", "top level"),
        ('config = "other.toml"', "cannot include another"),
        ('lr = 1\nmodel = "C:\\Users"', "line 2.*single quotes"),
        ("```toml\nlr = 1\n```", "line 1.*code fence"),
        ("lr = 1\nmodel\xa0= 'm'", "line 2.*no-break"),
        ("model = “m”", "line 1.*curly quotes"),
        ('model = "é"'.encode("cp1252"), "Save it as UTF-8"),
        pytest.param("stop = " + "[" * 5000, "nested too deeply|not valid TOML", id="deep"),
        pytest.param("#" * (2**20 + 1), "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(config, content, message):
    with pytest.raises(UserError, match=message):
        Job(model="m", config=config(content))


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_any_line_end_is_read(config, end):
    job = Job(config=config(end.join(["# A job", 'model = """a', 'b"""', "lr = 0.5"])))
    assert (job.model, job.lr) == ("a\nb", 0.5)


def test_a_missing_choice_lists_the_choices():
    class Fit(Settings):
        law: Literal["power", "sigmoid"]
        """The law."""

    with pytest.raises(UserError, match=r"^--law is required. The law. One of power, sigmoid.$"):
        Fit()


def test_a_command_takes_its_settings_as_keywords():
    @command(Job)
    def train(settings: Job) -> int:
        """Train."""
        return settings.group_size

    assert train(model="m", group_size=4) == 4
    assert (train.__name__, train.__doc__) == ("train", "Train.")
    signature = inspect.signature(train)
    assert str(signature.parameters["model"]) == "model: str"
    assert str(signature.parameters["group_size"]) == "group_size: int = 8"
    assert signature.return_annotation is int
    with pytest.raises(TypeError, match="keyword"):
        train("m")
