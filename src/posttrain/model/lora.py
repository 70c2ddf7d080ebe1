"""Low-rank adapters on every matrix of the decoder, stored in `peft`'s format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from posttrain.core.errors import UserError
from posttrain.model import patch
from posttrain.model.fingerprints import ADAPTER_WEIGHTS, BaseRecord
from posttrain.model.snapshot import Snapshot
from posttrain.quant import LowRank, Weight


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    seed: int = 0
    base: str = "merged"
    """`merged` quantizes each matrix with its adapter added. `packed` adds the adapter to its output."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self | None:
        """From a trainer's settings, or from those that a run stored."""
        if not settings.get("lora_rank"):
            return None
        base = settings.get("lora_base") or "merged"
        return cls(settings["lora_rank"], settings["lora_alpha"], settings["seed"], base)


class Adapters:
    def __init__(self, model: Any, weights: Mapping[str, Weight], head: str, lora: Lora) -> None:
        """Freeze `model`, and give an adapter to each of its weights but the head and the routers."""
        model.requires_grad_(False)
        self.lora = lora
        self._base = BaseRecord.at(model.name_or_path)  # now, as its files may change during the training
        self.temporary_base: Snapshot | None = None
        """Holds the base's files, if it was given in memory and they are nowhere else."""
        self._has_tower = hasattr(model.config, "vision_config")
        self._weights = {
            name: weight
            for name, weight in weights.items()
            if (owner := name.rpartition(".")[0]) != head and not patch.is_router(model.get_submodule(owner))
        }
        self.parameters: dict[str, Tensor] = {}
        generator = torch.Generator().manual_seed(lora.seed)
        for name, weight in self._weights.items():
            experts, outputs, inputs = weight.shape
            bound = 1 / math.sqrt(inputs)
            a = torch.empty(experts, lora.rank, inputs).uniform_(-bound, bound, generator=generator)
            a = a.to(model.get_input_embeddings().weight.device)  # the matrix may not be in place yet
            b = a.new_zeros(experts, outputs, lora.rank)
            weight.adapter = LowRank(
                a.requires_grad_(), b.requires_grad_(), lora.alpha / lora.rank, lora.base == "merged"
            )
            self.parameters |= {f"{name}.lora_A": a, f"{name}.lora_B": b}

    def keep_base_in(self, folder: Path) -> None:
        """Gives a temporary base a lasting place, which every later `save` refers to."""
        if self.temporary_base:
            self._base, self.temporary_base = self._base.copied_into(folder), None

    def save(self, folder: Path) -> None:
        from peft import LoraConfig  # slow to import

        base = self._base.copied_into(folder) if self.temporary_base else self._base
        stacked = sorted(name for name in self._weights if not name.endswith(".weight"))
        modules = [name.removesuffix(".weight") for name in self._weights if name not in stacked]
        LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base.location,
            r=self.lora.rank,
            lora_alpha=self.lora.alpha,  # type: ignore[arg-type]
            # A vision tower's modules have the same last names as the decoder's.
            target_modules=modules if self._has_tower else sorted({name.split(".")[-1] for name in modules}),
            target_parameters=sorted({".".join(name.split(".")[-2:]) for name in stacked}) or None,
            fan_in_fan_out=any(weight.transposed for weight in self._weights.values()),
        ).save_pretrained(str(folder))
        tensors = {name: _flat(name, view).contiguous() for name, view in self._stored_views().items()}
        # One entry only: safetensors writes several in a random order, and equal runs would differ.
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"lora_base": self.lora.base})
        base.record_in(folder)

    def load(self, folder: Path, config: Mapping[str, Any]) -> None:
        """Continue from adapters that `save` wrote."""
        if (config.get("r"), config.get("lora_alpha")) != (self.lora.rank, self.lora.alpha):
            raise UserError(
                f"To continue the adapters in {folder}, use --lora-rank {config.get('r')} --lora-alpha "
                f"{config.get('lora_alpha')}. Or leave out --lora-rank to merge them and train every weight."
            )
        stored, views = load_file(folder / ADAPTER_WEIGHTS), self._stored_views()
        shapes = {name: _flat(name, view).shape for name, view in views.items()}
        if config.get("use_rslora") or {name: each.shape for name, each in stored.items()} != shapes:
            raise UserError(
                f"The adapters in {folder} are of another kind than posttrain's, so it cannot continue "
                "them. Leave out --lora-rank to merge them and train every weight."
            )
        for name, view in views.items():
            view.copy_(stored[name].view(view.shape))

    def _stored_views(self) -> dict[str, Tensor]:
        """Returns A as [experts, rank, inputs] and B as [outputs, rank, experts], by `peft`'s names."""
        views = {}
        for name, weight in self._weights.items():
            assert weight.adapter
            owner, _, parameter = name.rpartition(".")
            # peft wraps the experts once for each of their parameters, and the first ends up inside.
            key = f"base_model.model.{owner}" + (".base_layer" if parameter == "gate_up_proj" else "")
            views[f"{key}.lora_A.weight"] = weight.adapter.a.detach()
            views[f"{key}.lora_B.weight"] = weight.adapter.b.detach().permute(1, 2, 0)
        return views


def _flat(name: str, view: Tensor) -> Tensor:
    return view.flatten(0, 1) if name.endswith("lora_A.weight") else view.flatten(1)
