"""The settings of posing problems to a model, and of judging its responses."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from posttrain.config.base import Settings, is_repeatable, require
from posttrain.config.common import ModelSettings, Quant, ReadingSettings

Match = Literal["auto", "math", "exact", "choice"]

EPISODES = "builtin:episodes"
"""Rows with empty prompts, for an environment that sets its own tasks."""
GYM_REWARD = "gym"
"""The --reward that stands for a reasoning-gym task's own scorer."""
MAX_TEMPERATURE = 100


class RewardSettings(Settings):
    help_group = "The task and its reward"

    match: Match = "auto"
    """How answers are graded. `auto`: `choice` for a row with options, `exact` with an image, else `math`."""
    reward: tuple[Annotated[str, Field(min_length=1)], ...] | None = None
    """FILE.py:FUNCTION or MODULE:FUNCTION, written for TRL or for verl, or a reward model's id. Several are
    summed. Default: 1 for a correct answer, else 0; for gym:TASK it is `gym`, the task's own scorer."""
    reward_weight: tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...] | None = None
    """The weight of each --reward, in the same order. Default: 1 for each."""
    reward_timeout: float = Field(default=600.0, gt=0, le=86_400)
    """The seconds that one call of a reward function may take."""
    reward_input: Literal["auto", "text"] = "auto"
    """`auto` gives rewards messages where the chat template is applied. `text` keeps a text prompt text."""

    @field_validator("reward", "reward_weight", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        if isinstance(given, str | int | float) and not isinstance(given, bool):
            return [given]
        return None if given in ([], ()) else given

    @model_validator(mode="before")
    @classmethod
    def _gym_brings_its_scorer(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = ("benchmark",) if "benchmark" in cls.model_fields else ("data", "eval_data")
        values = [given[name] for name in names if given.get(name)]
        sources = [
            each for value in values for each in (value if isinstance(value, list | tuple) else [value])
        ]
        is_gym = {str(each).startswith("gym:") for each in sources}
        if given.get("reward") or True not in is_gym:
            return given
        if False in is_gym:
            raise ValueError(
                "gym:TASK has its own scorer, which cannot judge the other data. Use them apart."
            )
        return given | {"reward": [GYM_REWARD]}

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
    """The most tokens in a response, over all of its turns and tool results."""
    temperature: float = Field(default=0.8, ge=0, le=MAX_TEMPERATURE)
    """Divides the logits, in the sampler and the learner alike."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(default=None, ge=1, le=1_000_000)
    """Draw from this many of the likeliest tokens."""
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


class TaskSettings(SamplingSettings, ToolSettings, RewardSettings, ReadingSettings, ModelSettings):
    """What the commands that sample share."""

    help_group = "The task and its reward"
    judges_responses: ClassVar[bool] = True
    """Whether every response needs a gold answer or a reward."""

    max_prompt_tokens: int | None = Field(default=None, ge=1, lt=2**63)
    """Leave out the rows whose prompts are longer, and say how many."""

    @property
    def has_own_reward(self) -> bool:
        """Whether the user's code may judge responses. It then gets every column, and needs no answers."""
        return bool(self.reward or self.environment)


class UnjudgedSettings(TaskSettings):
    """Poses prompts that need no answers, for a command whose own flags are fewer."""

    judges_responses: ClassVar[bool] = False


class AnsweringSettings(TaskSettings):
    """What `eval` and `generate` share."""

    help_group = "Sampling"

    quant: Quant = "w8a16"
    """Bits of the weights and of the activations. A run folder brings its own default."""
    temperature: float = Field(default=0.0, ge=0, le=MAX_TEMPERATURE)
    """0 takes the likeliest token. With several --samples, the default is 0.8."""
    samples: int = Field(default=1, ge=1, le=4096)
    """Responses to each prompt. In `eval`, more than one also gives pass@k."""
    limit: int | None = Field(default=None, ge=1, lt=2**63)
    """Use only the first this many rows of each data set."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0 and "temperature" in self.model_fields_set:
            raise ValueError("At --temperature 0 all --samples would be the same. Raise it, or take one.")
        return self


class EvalSettings(AnsweringSettings):
    data: tuple[str, ...] = Field(min_length=1)
    """A benchmark: a file, a folder, a Hub data set, builtin:arithmetic, or gym:TASK."""
    responses: str | None = Field(default=None, min_length=1)
    """A new JSONL file to write every response to, with its grade."""
