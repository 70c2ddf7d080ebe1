"""The settings of `score`, and which of them each metric depends on."""

import difflib
import re
import sys
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from posttrain.config.base import Settings, require
from posttrain.config.common import CodeSettings, DataSettings, DeviceSettings, Quant
from posttrain.config.task import RewardSettings, SamplingSettings
from posttrain.core import limits

_OF_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "stop", "ignore_eos", "seed", "samples")
METRIC_OPTIONS = {
    "spectrum": ("quant", "window", "mlp", "similarities"),
    "ifd": ("quant", "ifd_model"),
    "reward": ("reward_model",),
    "instag": ("judge",),
    "difficulty": ("judge",),
    "hidden": ("quant",),
    "gradient": ("quant",),
    "pass_rate": ("quant", *_OF_SAMPLING, "match", "reward", "reward_weight", "reward_input"),
}
"""Each metric, and the settings that its values depend on."""

_QUERY = re.compile(r"(api-version=[\w.-]+)?")


class SpectrumSettings(Settings):
    window: int = Field(default=32, ge=2, le=10**9)
    """The `_window` scores come from the gradient's part at this many positions, a response's first."""
    mlp: bool = False
    """Also keep the spectra of each layer's MLP."""
    similarities: bool = False
    """Also keep the cosines between gradients, within a layer and between neighbouring layers."""


class OtherModelSettings(Settings):
    ifd_model: str | None = Field(default=None, min_length=1)
    """The model that IFD is measured on. Default: --model."""
    reward_model: str | None = Field(default=None, min_length=1)
    """A sequence-classification model, for the reward metric."""
    judge: str | None = Field(default=None, min_length=1)
    """For instag and difficulty: a local chat model, or a model's name at --judge-url. Default: --model."""
    judge_url: str | None = Field(default=None, min_length=1)
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Its key is $POSTTRAIN_JUDGE_KEY."""
    judge_timeout: float = Field(default=60.0, gt=0, le=10**6)
    """Seconds to wait for each of its replies."""


class PassRateSettings(SamplingSettings, RewardSettings):
    help_group = "Sampling"

    samples: int = Field(default=8, ge=2, le=limits.MAX_GROUP_SIZE)
    """For pass_rate, the responses to each problem."""


class ScoreSettings(
    OtherModelSettings, SpectrumSettings, PassRateSettings, CodeSettings, DeviceSettings, DataSettings
):
    model: str = Field(min_length=1)
    """A Hugging Face Hub id, a model's folder, or a run folder."""
    out: str = Field(min_length=1)
    """The folder for the scores. The same command resumes; more --metrics or a larger --limit add to it."""
    metrics: tuple[str, ...] = ("spectrum",)
    """Any of spectrum, ifd, instag, difficulty, reward, hidden and gradient, with commas between, or
    pass_rate for RL problems. With --target, the default is hidden."""
    target: str | None = Field(default=None, min_length=1)
    """A few rows, and at most 1,000, of the task that the model is meant for. Each row's `similarity` to them
    is by gradient if the folder has that metric, and else by hidden states."""
    quant: Quant | None = None
    """The bits to score at. Default: fp32 for spectrum and ifd, as in their papers, and else w8a16."""
    limit: int | None = Field(default=None, ge=1, le=sys.maxsize)
    """Score only the first this many rows."""
    max_tokens: int = Field(default=1024, ge=2, le=10**12)
    """Longer rows are cut here, and marked in `cut_tokens`."""

    def quant_of(self, metric: str) -> Quant:
        return self.quant or ("none" if metric in ("spectrum", "ifd") else "w8a16")

    @model_validator(mode="before")
    @classmethod
    def _target_brings_its_metric(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"metrics": ["hidden"]} | given if given.get("target") else given

    @field_validator("metrics")
    @classmethod
    def _known_metrics(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = [
            name.strip().lower().replace("-", "_")
            for each in given
            for name in each.split(",")
            if name.strip()
        ]
        for name in names or [""]:
            if name not in METRIC_OPTIONS:
                nearest = difflib.get_close_matches(name, METRIC_OPTIONS, n=1, cutoff=0)[0]
                raise ValueError(f"{name!r} is none of {', '.join(METRIC_OPTIONS)}. Did you mean {nearest}?")
        return tuple(name for name in METRIC_OPTIONS if name in names)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require({"At --temperature 0 all --samples would be the same. Raise it.": self.temperature})
        if self.judge_url:
            _check_address(self.judge_url)  # not a field's rule, whose message would repeat any key in it
            if not self.judge:
                raise ValueError("--judge-url needs --judge, the name of a model that it serves.")
        return self


def _check_address(url: str) -> None:
    try:
        address = urlsplit(url)
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise ValueError(
            "--judge-url starts with http:// or https:// and a host, as in http://localhost:8000/v1."
        )
    if address.username or address.password or address.fragment or not _QUERY.fullmatch(address.query):
        raise ValueError(
            "--judge-url is saved with the scores, so it cannot hold a password, a fragment, or any query "
            "but ?api-version=. Put the key in POSTTRAIN_JUDGE_KEY."
        )
