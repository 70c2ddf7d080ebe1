"""One step of fine-tuning: the mean loss of a batch's assistant tokens, and an update."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from time import perf_counter
from typing import Any

import torch

from posttrain.finetune.job import Job
from posttrain.learner import Shards
from posttrain.model import Network, Transcript
from posttrain.model.template import packed
from posttrain.policy import Policy
from posttrain.reinforce import shared, task
from posttrain.reinforce.benchmarks import Benchmark
from posttrain.runs import Checkpoint
from posttrain.train.settings import SFTSettings
from posttrain.training.journal import Metrics
from posttrain.training.learning import learner_for, lora_for


@dataclass
class Counters:
    step: int = 0
    examples_seen: int = 0
    tokens_seen: int = 0
    image_tokens_seen: int = 0


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, self.settings = job, (settings := job.settings)
        shards, lora = Shards(), lora_for(settings, settings.seed)
        divide, self._group = shards.divide if settings.shard else None, shards.group
        self.policy = policy = Policy(job.source, settings.quant, lora, exact=False, divide=divide)
        policy.stop_also_at(job.template.end_ids)
        factors = _freeze_or_set_rates(policy.network, settings)
        self.learner = learner_for(
            policy, policy.scheme, shards, settings, job.plan.micro_batch_tokens, factors
        )
        self._counters = Counters()

    @property
    def steps_done(self) -> int:
        return self._counters.step

    def step(self) -> tuple[Metrics, tuple[()]]:
        counters, start = self._counters, perf_counter()
        counters.step += 1
        batch, lr = self.job.schedule.batch(counters.step), self.job.schedule.lr(counters.step)
        trained = sum(each.trained_tokens for each in batch)
        loss = self.learner.imitate(
            self._share(batch), trained, recompute=self.job.plan.gradient_checkpointing
        )
        norm = self.learner.step(lr)
        counters.examples_seen += len(self.job.schedule.row_numbers(counters.step))
        counters.tokens_seen += (tokens := sum(map(len, batch)))
        counters.image_tokens_seen += sum(each.image_tokens for each in batch)
        return {
            "step": counters.step,
            "loss": sum(self._group.gather(loss)),
            "grad_norm": norm,
            "skipped_updates": int(not math.isfinite(norm)),
            "lr": lr,
            "tokens": tokens,
            "trained_tokens": trained,
            "seconds": perf_counter() - start,
        } | self.totals(), ()

    def totals(self) -> Metrics:
        counters = self._counters
        return {
            "params": self.policy.network.size,
            "epoch": counters.examples_seen / len(self.job.train.rows),
            "examples_seen": counters.examples_seen,
            "tokens_seen": counters.tokens_seen,
            "text_tokens_seen": counters.tokens_seen - counters.image_tokens_seen,
            "image_tokens_seen": counters.image_tokens_seen,
            "flops": 6.0 * self.job.size.active_parameters * counters.tokens_seen,
        }

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        metrics: Metrics = {}
        if self.job.held_out:
            rows, network = self.job.held_out.transcripts, self.policy.network
            batches = packed(self._share(rows), self.learner.micro_batch_tokens)
            total = sum(float(network.logprobs(each, self.policy.scheme).double().sum()) for each in batches)
            metrics["eval_loss"] = -sum(self._group.gather(total)) / sum(each.trained_tokens for each in rows)
        scores = []
        for name, (problems, posed) in self.job.benchmarks.items():
            answers = shared.draw(
                self.policy.sampler, problems.items, task.sampling(posed, self.policy.tokenizer, 1)
            )
            scores.append(Benchmark.measured(name, problems.items, [float(each.correct) for each in answers]))
        if scores:
            metrics |= {
                "eval_accuracy": fmean(each.accuracy for each in scores),
                "eval_benchmarks": [*map(asdict, scores)],
            }
        return metrics

    def state(self) -> dict[str, Any]:
        return {"counters": asdict(self._counters), "optimizer_steps": self.learner.optimizer.steps}

    def restore(self, checkpoint: Checkpoint) -> None:
        self._counters = Counters(**checkpoint.state["counters"])
        self.learner.optimizer.steps = checkpoint.state["optimizer_steps"]

    def _share(self, rows: Sequence[Transcript]) -> list[Transcript]:
        return self._group.share(rows, self._group.partition([len(each) for each in rows]))


def _freeze_or_set_rates(network: Network, settings: SFTSettings) -> dict[str, float]:
    """Each trained parameter's learning rate, as a multiple of --lr."""
    rates = dict.fromkeys(network.parameters().values(), settings.language_lr)
    if network.vision and not network.adapters:
        rates |= dict.fromkeys(network.vision.tower.parameters(), settings.vision_lr)
        rates |= dict.fromkeys(network.vision.projector.parameters(), settings.projector_lr)
    for parameter, rate in rates.items():
        parameter.requires_grad_(rate != 0)
    return {
        name: own / (settings.lr or own)
        for name, each in network.parameters().items()
        if (own := rates[each])
    }
