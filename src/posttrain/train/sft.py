"""`posttrain sft`: supervised fine-tuning of text and vision-language models, by cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from posttrain.config.base import Settings, command, flag, require
from posttrain.core import limits, progress
from posttrain.core.errors import UserError
from posttrain.data import Example
from posttrain.distributed import in_process_group
from posttrain.train.dry_run import SFTDryRunResult
from posttrain.train.offline import OfflineTrainer
from posttrain.train.settings import OfflineSettings
from posttrain.train.summary import SFTResult

if TYPE_CHECKING:
    from posttrain.model import ModelSource

NEW_PROJECTOR_LEARNING_RATE = 1e-3


class VisionSettings(Settings):
    help_group = "Images"

    vision_tower: str | None = Field(default=None, min_length=1)
    """An image encoder, such as facebook/dinov2-small, to join to a text --model through a new projector."""
    image_tokens: int | None = Field(default=None, ge=1, le=limits.MAX_IMAGE_TOKENS)
    """With --vision-tower, pool each image to this many tokens, such as 16 or 64. Default: one a patch."""
    vision_lr: float = Field(default=0.0, ge=0, le=1)
    """The tower's learning rate. At 0 it is frozen, and each image's features are computed once."""
    projector_lr: float | None = Field(default=None, ge=0, le=1)
    """0 freezes it. Default: --lr; 1e-3 for a new one; 0 with LoRA."""
    language_lr: float | None = Field(default=None, ge=0, le=1)
    """The language model's learning rate. 0 freezes it. Default: --lr."""


class SFTSettings(VisionSettings, OfflineSettings):
    @model_validator(mode="after")
    def _vision_is_consistent(self) -> Self:
        require(
            {
                "--shard divides what trains the language model, so it cannot take --language-lr 0.": (
                    not self.shard or self.language_lr != 0
                ),
                "--image-tokens needs --vision-tower.": self.vision_tower or not self.image_tokens,
                "LoRA trains only the language model, so it cannot take --vision-tower, --vision-lr or "
                "--projector-lr. To train a projector alone, use --language-lr 0.": (
                    not (self.lora_rank and (self.vision_tower or self.vision_lr or self.projector_lr))
                ),
            }
        )
        return self


@command(SFTSettings)
@in_process_group()
def sft(settings: SFTSettings) -> SFTResult | SFTDryRunResult:
    """Fine-tune a text or vision-language model on the assistant's turns of conversations."""
    return SFTTrainer(settings).run()


class SFTTrainer(OfflineTrainer[SFTSettings]):
    command = "sft"

    def backward(self, examples: Sequence[Example], tokens: int) -> float:
        """The loss is the mean cross-entropy of the batch's trained tokens, which is `Policy`'s default."""
        return self.policy.backward(examples, divisor=tokens)

    # The rest is for vision-language models.

    def open_model(self) -> ModelSource:
        from posttrain.model.grids import GRID_FAMILIES

        settings, source = self.settings, super().open_model()
        self._named_source = source
        if settings.vision_tower:
            from posttrain.model.join import join

            self.use_defaults({"projector_lr": NEW_PROJECTOR_LEARNING_RATE})
            joined = Path(self.cleanup.enter_context(TemporaryDirectory()))
            with progress.task(f"Joining {settings.vision_tower} to {settings.model}"):
                join(source, settings.vision_tower, settings.image_tokens, settings.seed, joined)
            source = type(source)(joined, trust_remote_code=source.trusted)
        for name in ("vision_lr", "projector_lr"):
            if getattr(settings, name) and not source.sees:
                raise UserError(f"{flag(name)} needs a vision-language --model, or --vision-tower.")
        has_projector = source.config.model_type not in GRID_FAMILIES
        if settings.projector_lr and not has_projector:
            raise UserError("This model's projector is part of its tower, so train it with --vision-lr.")
        trains_vision = source.sees and (settings.vision_lr or (has_projector and settings.projector_lr != 0))
        if settings.language_lr == 0 and (settings.lora_rank or not trains_vision):
            raise UserError("With --language-lr 0, nothing is left to train.")
        return source

    def model_fingerprints(self) -> dict[str, str]:
        return self._named_source.fingerprints(self.settings.vision_tower)

    def learning_rate_factors(self) -> dict[str, float]:
        """The tower, the projector and the language model each have a rate. A rate of 0 freezes its part."""
        network, settings = self.policy.network, self.settings
        rates = dict.fromkeys(network.parameters().values(), settings.language_lr)
        if network.vision and not network.adapters:
            rates |= dict.fromkeys(network.vision.tower.parameters(), settings.vision_lr)
            rates |= dict.fromkeys(network.vision.projector.parameters(), settings.projector_lr)
        for parameter, rate in rates.items():
            parameter.requires_grad_(rate != 0)
        assert settings.lr
        return {
            name: rate / settings.lr for name, each in network.parameters().items() if (rate := rates[each])
        }
