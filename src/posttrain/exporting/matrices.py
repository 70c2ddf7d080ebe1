"""Finds the matrices that a scheme quantizes, and gives their integers to the writers."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from posttrain.core import progress
from posttrain.core.errors import UserError
from posttrain.exporting.formats import Unsupported
from posttrain.kernels import GROUP
from posttrain.kernels.reference import quantize_weights, weight_levels
from posttrain.model import Lora, ModelSource, patch
from posttrain.model.lora import Adapters
from posttrain.quant import LowRank, Scheme, Weight


class LowBit(NamedTuple):
    name: str
    weight: Weight
    bits: int

    def levels(self, expert: int = 0) -> tuple[Tensor, Tensor]:
        values, rounding = self.weight.values(expert), self.weight.rounding_of(expert, self.bits)
        levels, scales = weight_levels(values, self.bits, rounding)
        self._require_finite(scales)
        return levels, scales

    def round_in_place(self) -> None:
        for expert in range(self.weight.shape[0]):
            values, rounding = self.weight.values(expert), self.weight.rounding_of(expert, self.bits)
            self._require_finite(values.copy_(quantize_weights(values, self.bits, rounding)))

    def _require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise UserError(f"Cannot export {self.name}: its weights are too large for fp16 scales.")


def body_of(model: Any, scheme: Scheme) -> list[LowBit]:
    """Routers and vision towers are not quantized."""
    decoder = patch.decoder_of(model)
    return [
        LowBit(f"{owner}.{name}", weight, scheme.body_bits)
        for owner, module in decoder.named_modules(prefix=patch.name_of(model, decoder))
        if not patch.is_router(module)
        for name, weight in patch.weights_of(module).items()
    ]


def side_adapters(source: ModelSource, scheme: Scheme) -> Lora | None:
    """Returns the shape of adapters that were trained beside a packed base. Rounding must leave them out."""
    lora = source.own_lora
    return lora if lora and lora.base == "packed" and scheme.weight_bits != 32 else None


def adapters_of(source: ModelSource, model: Any, scheme: Scheme) -> dict[str, LowRank]:
    """Reads those adapters, by the names of their matrices."""
    if not ((lora := side_adapters(source, scheme)) and source.adapter):
        return {}
    weights = {each.name: each.weight for each in body_of(model, scheme)}
    Adapters(model, weights, "", lora).load(source.adapter, source.adapter_config)
    return {name: weight.adapter for name, weight in weights.items() if weight.adapter}


def head_of(model: Any, scheme: Scheme) -> LowBit:
    head = model.get_output_embeddings()
    return LowBit(f"{patch.name_of(model, head)}.weight", Weight(head.weight), scheme.head_bits)


def with_progress(matrices: list[LowBit]) -> Iterator[LowBit]:
    with progress.task("Rounding the weights", total=len(matrices)) as task:
        for matrix in matrices:
            yield matrix
            task.advance()


def require_family(config: Any, families: Collection[str]) -> None:
    if config.model_type not in families:
        raise Unsupported(f"it is a {config.model_type} model, not one of {', '.join(families)}")


def require_whole_groups(skeleton: Any, scheme: Scheme) -> None:
    """Our kernels pad a row's last group. No file format does."""
    for matrix in body_of(skeleton, scheme):
        if (inputs := matrix.weight.shape[2]) % GROUP:
            raise Unsupported(f"{matrix.name} has {inputs} inputs, which is not a multiple of {GROUP}")
