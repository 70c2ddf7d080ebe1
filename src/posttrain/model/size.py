"""How large a model is, worked out from its config before any weight is read."""

from dataclasses import dataclass
from typing import Any, Self

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from posttrain.kernels import Backend, round_up
from posttrain.model import patch, recurrent

_USUAL_STATE = 1 << 22


def logit_rows(vocabulary: int, backend: Backend) -> int:
    """Returns how many tokens' logits the learner holds at once."""
    return max(128, backend.sizes.logits // vocabulary // 128 * 128)


@dataclass(frozen=True)
class ModelSize:
    """What a memory plan needs to know of a model. The fields count values, apart from `saved_bytes`."""

    parameters: int
    active_parameters: int
    """The parameters that one token is multiplied by, which leaves out unused experts."""
    body: int
    head: int
    head_is_tied: bool
    """Whether the head is also the embedding."""
    narrow_embedding_bytes: int
    """The bytes that one weight of the embedding takes in a model that is held only packed."""
    largest_matrix: int
    """The size of the decoder's largest matrix. A stack of experts counts as one."""
    rearranged: int
    """The parameters that loading and saving may copy, because their files hold them in another shape."""
    adapters_per_rank: int
    saved_bytes: int
    """The bytes that one weight takes in the model's files."""
    layers: int
    width: int
    vocabulary: int
    cached_per_token: int
    kept_per_token: int
    """The values in a row of the activation cache, as `cached_per_token` is those in the KV cache."""
    state: int
    """The values that a sequence carries from token to token, in layers that have a state."""

    def sequences(self, backend: Backend) -> int:
        """Returns how many sequences to run at once. Large states allow fewer."""
        most = backend.sizes.sequences
        return max(most // 8, most * _USUAL_STATE // max(_USUAL_STATE, self.state))

    @property
    def unpacked(self) -> int:
        """The parameters outside the decoder's matrices, the head and the embedding."""
        return self.parameters - self.body - self.head * (1 if self.head_is_tied else 2)

    @classmethod
    def of(cls, skeleton: Any) -> Self:
        config, head = skeleton.config.get_text_config(), skeleton.get_output_embeddings()
        decoder_modules = [*patch.decoder_of(skeleton).modules()]
        shapes = [weight.shape for module in decoder_modules for weight in patch.weights_of(module).values()]
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        layers = config.num_hidden_layers
        cached, attended = zip(*(_attention_of(config, layer) for layer in range(layers)), strict=True)
        outputs = sum(min(chosen, experts) * rows for experts, rows, _ in shapes)
        body = sum(shape.numel() for shape in shapes)
        converted = any(isinstance(each, WeightConverter) for each in get_model_conversion_mapping(skeleton))
        return cls(
            parameters=sum(parameter.numel() for parameter in skeleton.parameters()),
            active_parameters=head.weight.numel()
            + sum(min(chosen, e) * rows * inputs for e, rows, inputs in shapes),
            body=body,
            head=head.weight.numel(),
            head_is_tied=head.weight is skeleton.get_input_embeddings().weight,
            narrow_embedding_bytes=head.weight.element_size() if patch.has_plain_embedding(skeleton) else 4,
            largest_matrix=max((shape.numel() for shape in shapes), default=0),
            rearranged=body if converted else 0,
            adapters_per_rank=sum(experts * (rows + inputs) for experts, rows, inputs in shapes),
            saved_bytes=head.weight.element_size(),
            layers=layers,
            width=config.hidden_size,
            vocabulary=len(head.weight),
            cached_per_token=max(1, sum(cached)),
            kept_per_token=outputs + sum(attended),
            state=sum(rule.state_size for module in decoder_modules for rule in recurrent.rules_of(module)),
        )


def _attention_of(config: Any, layer: int) -> tuple[int, int]:
    """Returns the values that a layer's attention caches for a token, and those that it gives."""
    if (getattr(config, "layer_types", None) or {layer: ""})[layer] in ("conv", "linear_attention"):
        return 0, 0
    borrows = layer >= config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    own = config.per_layer_config[layer] if config.is_heterogeneous else config
    heads = getattr(own, "num_attention_heads", 1)
    head_dim = getattr(own, "head_dim", None) or own.hidden_size // heads
    kv_heads = 0 if borrows else getattr(own, "num_key_value_heads", None) or heads
    return 2 * kv_heads * round_up(head_dim), heads * head_dim
