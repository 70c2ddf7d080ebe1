"""`posttrain check`: what a data set holds, before any time is spent on it."""

from pydantic import Field

from posttrain.core.errors import UserError
from posttrain.core.settings import command
from posttrain.data import Conversation, Conversations, Reading
from posttrain.quality.inspection import CheckResult, inspect, prompt_key
from posttrain.settings import CodeSettings, ReadingSettings, SFTSettings
from posttrain.training.prompting import as_trained


class CheckSettings(CodeSettings, ReadingSettings):
    file: str = Field(min_length=1)
    """A file, a folder, a Hub data set, or builtin:arithmetic."""
    model: str | None = Field(default=None, min_length=1)
    """Count tokens and mark the trained ones as `sft` would for this model. Only its tokenizer is read."""
    max_tokens: int = Field(default=SFTSettings.model_fields["max_tokens"].default, ge=2)
    """With --model, list the rows that would be cut here."""
    eval_data: str | None = Field(default=None, min_length=1)
    """List the rows whose prompts are also in this."""
    show: int = Field(default=0, ge=0)
    """The row to view, from 0; if that is unusable, the next that is not."""


@command(CheckSettings, positional="file")
def check(settings: CheckSettings) -> CheckResult:
    """Report a data set's layout, lengths, duplicates and unusable rows."""
    settings = as_trained(settings, settings.model, settings.file, "train")
    reading = Reading.of(vars(settings))
    data = Conversations(settings.file, "train", reading, need_replies=False, or_graded=True)
    held_out, template = None, None
    if settings.eval_data:
        others = Conversations(settings.eval_data, "test", reading, need_replies=False)
        held_out = {prompt_key(row) for row in others if isinstance(row, Conversation)}
    if settings.model:
        from posttrain.models import ModelSource, Template  # takes seconds, for transformers

        tokens = ModelSource(settings.model, trust_remote_code=settings.trust_remote_code).tokens
        template = Template.of(tokens, vars(settings), spaced=data.layout.formatted)
    result = inspect(data, template, settings.max_tokens, held_out, settings.show)
    if settings.show >= result.rows:
        raise UserError(f"--show {settings.show}: the rows of {settings.file} are 0 to {result.rows - 1}.")
    return result
