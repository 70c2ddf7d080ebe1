"""Scores RL problems by how the model fares on them. One whose responses are all alike teaches nothing."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any

from posttrain.config import TaskSettings
from posttrain.core.statistics import known_mean
from posttrain.data import Conversation, Problems, Reading
from posttrain.evaluation.problems import PosedProblem, open_user_code, pose, sampling_of
from posttrain.evaluation.samples import Rewarder, draw_samples, in_groups
from posttrain.selection.settings import ScoreSettings

if TYPE_CHECKING:
    from posttrain.model import Template
    from posttrain.policy import Policy


class PassRates:
    def __init__(self, settings: ScoreSettings, cleanup: ExitStack) -> None:
        shared = {name: value for name, value in vars(settings).items() if name in TaskSettings.model_fields}
        shared["quant"] = settings.quant_of("pass_rate")
        self.posing = TaskSettings.model_construct(**shared)
        self._samples = settings.samples
        self._reader = Problems(settings.data, "train", Reading.of(vars(settings)), need_answers=False)
        _, self.reward = open_user_code(self.posing, cleanup)

    def posed(self, template: Template, row: Conversation) -> tuple[PosedProblem, list[str]]:
        """Raises UnusableRow."""
        assert row.source
        return pose(template, self.posing, None, self._reader.read(row.source, row.row))

    def score(self, policy: Policy, template: Template, rows: Sequence[Conversation]) -> list[dict[str, Any]]:
        """Every process calls it, with the same rows."""
        problems = [self.posed(template, row)[0] for row in rows]
        samples = draw_samples(policy, problems, sampling_of(self.posing, policy.tokenizer, self._samples))
        Rewarder(self.reward, self._samples, problems).reward_held_out(samples, self._samples, {})
        lines: list[dict[str, Any]] = []
        for group in in_groups(samples, self._samples):
            lines.append({"pass_rate": known_mean(each.correct for each in group)})
            lines[-1]["cut_off"] = fmean(each.cut_off for each in group)
            if self.reward and (rewards := [each.reward for each in group if each.reward is not None]):
                lines[-1] |= {"mean_reward": fmean(rewards), "reward_std": pstdev(rewards)}
        return lines
