"""The settings of posing problems to a model, and of `eval`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from posttrain.config.base import Settings, is_repeatable, require
from posttrain.config.common import ModelSettings, Quant, ReadingSettings

Match = Literal["auto", "math", "exact", "choice"]

EPISODES = "builtin:episodes"
"""Rows with empty prompts, for an environment that sets its own tasks."""
REWARD_SECONDS = 600.0
MAX_TEMPERATURE = 100


class ProblemSettings(Settings):
    help_group = "The task and its reward"

    max_prompt_tokens: int | None = Field(default=None, ge=1, lt=2**63)
    """Leave out the rows whose prompts are longer, and say how many."""
    match: Match = "auto"
    """How answers are graded. `auto`: `choice` for a row with options, `exact` with an image, else `math`."""
    reward: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    """FILE.py:FUNCTION or MODULE:FUNCTION, written for TRL or for verl. Several are summed. Default: 1 for a
    correct answer, else 0."""
    reward_weight: tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...] | None = None
    """The weight of each --reward, in the same order, from -1e6 to 1e6. Default: 1 for each."""
    reward_timeout: float = Field(default=REWARD_SECONDS, gt=0, le=86_400)
    """The seconds that one call of a reward function may take, up to a day."""
    reward_input: Literal["auto", "text"] = "auto"
    """`auto` gives rewards messages where the chat template is applied. `text` keeps a text prompt text."""

    @field_validator("reward", "reward_weight", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        if isinstance(given, str | int | float) and not isinstance(given, bool):
            return [given]
        return None if given in ([], ()) else given

    @model_validator(mode="after")
    def _a_weight_for_each_reward(self) -> Self:
        rewards, weights = self.reward or (), self.reward_weight
        if weights and len(weights) != len(rewards):
            raise ValueError(
                f"Give one --reward-weight for each --reward, or none: there are {len(weights)} for "
                f"{len(rewards)}."
            )
        return self


class ToolSettings(Settings):
    help_group = "Tools"

    tools: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """FILE.py, whose public functions the model may call, or FILE.py:FUNCTION. Write them as for TRL."""
    environment: str | None = Field(default=None, min_length=1)
    """FILE.py:CLASS, with `reset`, methods that are tools, and perhaps `get_reward`. Each rollout has
    its own. With it, --data is optional."""
    max_turns: int | None = Field(default=None, ge=1, le=10_000)
    """The most turns that the model takes in a rollout. Default: as many as fit in --max-new-tokens."""
    tool_timeout: float = Field(default=30.0, gt=0, le=86_400)
    """The seconds that one call of a tool may take."""

    @model_validator(mode="before")
    @classmethod
    def _episodes_need_no_data(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("environment") and given.get("data") is None and "data" in cls.model_fields:
            return given | {
                "data": [EPISODES] if is_repeatable(cls.model_fields["data"].annotation) else EPISODES
            }
        return given

    @model_validator(mode="after")
    def _turns_need_tools(self) -> Self:
        require(
            {
                "--max-turns needs --tools or --environment.": self.tools
                or self.environment
                or not self.max_turns
            }
        )
        return self


class SamplingSettings(Settings):
    help_group = "Sampling"

    max_new_tokens: int = Field(default=256, ge=1, le=1_000_000)
    """The most tokens in a response, up to a million."""
    temperature: float = Field(default=0.8, ge=0, le=MAX_TEMPERATURE)
    """Divides the logits, in the sampler and the learner alike. At most 100."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(default=None, ge=1, le=1_000_000)
    """Draw from this many of the likeliest tokens, up to a million."""
    stop: tuple[str, ...] = ()
    """Text that ends a response. A typed \\n is a line break."""
    ignore_eos: bool = False
    """Carry on past the model's end tokens."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes the order of the data and every sample."""

    @field_validator("stop")
    @classmethod
    def _typed_line_breaks(cls, stops: tuple[str, ...]) -> tuple[str, ...]:
        if not all(stops):
            raise ValueError("a stop string cannot be empty. For a line break, type '\\n'")
        return tuple(stop.replace("\\n", "\n") for stop in stops)

    @field_validator("temperature")
    @classmethod
    def _usable_temperature(cls, temperature: float) -> float:
        if 0 < temperature < 1e-3:
            raise ValueError("should be 0.001 or more, or 0 for the likeliest token")
        return temperature


class TaskSettings(SamplingSettings, ToolSettings, ProblemSettings, ReadingSettings, ModelSettings):
    """What `rl` and `eval` share."""

    @property
    def has_own_reward(self) -> bool:
        """Whether the user's code may judge responses. It then gets every column, and needs no answers."""
        return bool(self.reward or self.environment)


class EvalSettings(TaskSettings):
    data: tuple[str, ...] = Field(min_length=1)
    """A benchmark: a file, a folder, a Hub data set, or builtin:arithmetic."""
    quant: Quant = "w8a16"
    """Bits of the weights and of the activations. A run folder brings its own default."""
    temperature: float = Field(default=0.0, ge=0, le=MAX_TEMPERATURE)
    """At most 100; 0 takes the likeliest token. With several --samples, the default is 0.8."""
    samples: int = Field(default=1, ge=1, le=4096)
    """Responses to each problem, up to 4,096. More than one also gives pass@k."""
    limit: int | None = Field(default=None, ge=1, lt=2**63)
    """Use only the first this many problems of each benchmark."""
    responses: str | None = Field(default=None, min_length=1)
    """A new JSONL file to write every response to, with its grade."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0 and "temperature" in self.model_fields_set:
            raise ValueError("At --temperature 0 all --samples would be the same. Raise it, or take one.")
        return self
