"""What llama.cpp must be told of each family, how it wants its tensors, and what it takes for granted."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType
from torch import Tensor

from posttrain.exporting.matrices import require_family
from posttrain.model import patch

Named = list[tuple[str, Tensor]]
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


class Family:
    """A decoder with attention and a gated MLP in every layer. Subclasses say how theirs differs."""

    architecture: MODEL_ARCH
    activations: tuple[str, ...] = ("silu", "swish")
    scalings: tuple[str, ...] = ("default", "linear", "yarn")
    turns_neighbours = False
    """transformers turns a head's channel i with i + width / 2, and llama.cpp may turn neighbours."""
    slides = False
    """Whether llama.cpp gives the family a sliding window."""
    has_own_head = True
    """Whether llama.cpp reads a head that is apart from the embedding."""

    def __init__(self, model: Any) -> None:
        self.decoder, self.config = patch.decoder_of(model), model.config.get_text_config()

    def faults(self) -> Iterator[str]:
        """Yields each reason that llama.cpp would compute something else."""
        config, scaling = self.config, self.rotary["rope_type"]
        activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
        if activation not in self.activations:
            yield f"its activation is {activation}, and llama.cpp would run {self.activations[0]}"
        if scaling not in self.scalings:
            yield f"posttrain does not write {scaling} rotary scaling for {config.model_type}"
        if scaling == "yarn" and (others := self.rotary.keys() - _YARN_KEYS):
            yield f"posttrain does not write YaRN's {min(others)}"

    @property
    def rotary(self) -> dict[str, Any]:
        return self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    @property
    def head_width(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def key_heads(self) -> int | list[int]:
        return self.config.num_key_value_heads

    @property
    def mlp_width(self) -> int | list[int]:
        return self.config.intermediate_size

    @property
    def trained_context(self) -> int:
        stretch = self.rotary["factor"] if self.rotary["rope_type"] == "yarn" else 0
        stretched = int(stretch * self.rotary.get("original_max_position_embeddings", 0))
        return max(self.config.max_position_embeddings, stretched)

    @property
    def context(self) -> int:
        """Up to its window, sliding attention is full attention."""
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        is_cut = "sliding_attention" in kinds and not self.slides
        window = getattr(self.config, "sliding_window", None) if is_cut else None
        return min(self.trained_context, window or self.trained_context)

    def is_every(self, period: int, kind: str) -> bool:
        """Whether the layers of this kind are the last of every `period`, and no others."""
        kinds = enumerate(self.config.layer_types, 1)
        return all((each == kind) == (number % period == 0) for number, each in kinds)

    def describe(self, writer: GGUFWriter) -> None:
        config, rotary = self.config, self.rotary
        writer.add_block_count(len(self.decoder.layers))
        writer.add_context_length(self.context)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(self.mlp_width)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(self.key_heads)
        writer.add_key_length(self.head_width)
        writer.add_value_length(self.head_width)
        writer.add_layer_norm_rms_eps(getattr(config, "norm_eps", None) or config.rms_norm_eps)
        if experts := next(filter(patch.is_experts, self.decoder.modules()), None):
            writer.add_expert_count(len(experts.down_proj))
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(experts.down_proj.shape[2])

        writer.add_rope_dimension_count(2 * len(self.frequencies))
        writer.add_rope_freq_base(rotary["rope_theta"])
        if rotary["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(rotary["rope_type"]))
            writer.add_rope_scaling_factor(rotary["factor"])
        if "original_max_position_embeddings" in rotary and rotary["rope_type"] != "llama3":
            writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
        if rotary["rope_type"] in (
            "llama3",
            "proportional",
        ):  # llama.cpp divides each frequency by one of these
            unscaled = rotary["rope_theta"] ** -(torch.arange(len(self.frequencies)) / len(self.frequencies))
            writer.add_tensor(
                "rope_freqs.weight", (unscaled / self.frequencies).clamp(max=1e30).float().numpy()
            )

    @property
    def frequencies(self) -> Tensor:
        embedding = self.decoder.rotary_emb
        return embedding.inv_freq if hasattr(embedding, "inv_freq") else embedding.full_attention_inv_freq

    def values(self, name: str, values: Tensor) -> Tensor:
        """Returns what llama.cpp stores for a weight that is not quantized."""
        return values

    def rows(self, name: str, rows: Tensor) -> Named:
        """Renames a tensor, splits it, or orders its rows. Blocks lie within rows, so none is cut.

        A name of `transformers` that `gguf` can translate may stay.
        """
        if name.endswith("experts.gate_up_proj"):
            gate, up = rows.chunk(2, dim=1)
            return [
                (in_block(name, "ffn_gate_exps.weight"), gate),
                (in_block(name, "ffn_up_exps.weight"), up),
            ]
        if name.endswith("experts.down_proj"):
            return [(in_block(name, "ffn_down_exps.weight"), rows)]
        if name.endswith(("mlp.gate.weight", "router.weight")):
            return [(in_block(name, "ffn_gate_inp.weight"), rows)]
        if self.turns_neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
            return [(name, rows.unflatten(0, (-1, 2, self.head_width // 2)).transpose(1, 2).flatten(0, 2))]
        return [(name, rows)]

    def columns(self, name: str, rows: Tensor) -> Tensor:
        """Orders a matrix's inputs, in whole blocks."""
        return rows


def in_block(name: str, theirs: str) -> str:
    """Returns llama.cpp's name for a tensor that is in the same layer as `name`."""
    return re.sub(r".*?layers\.(\d+)\..*", rf"blk.\1.{theirs}", name)


class Llama(Family):
    architecture, turns_neighbours = MODEL_ARCH.LLAMA, True
    scalings = (*Family.scalings, "llama3")


class SmolLM3(Family):
    architecture, turns_neighbours = MODEL_ARCH.SMOLLM3, True

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        layers = enumerate(self.config.no_rope_layers[: len(self.decoder.layers)], 1)
        if any(bool(turns) != bool(number % 4) for number, turns in layers):
            yield "llama.cpp leaves rotary positions out of every fourth layer, and this model does not"


class Granite(Llama):
    """llama.cpp runs Granite as a Llama with four multipliers."""

    architecture = MODEL_ARCH.GRANITE

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_embedding_scale(self.config.embedding_multiplier)
        writer.add_attention_scale(self.config.attention_multiplier)
        writer.add_residual_scale(self.config.residual_multiplier)
        writer.add_logit_scale(self.config.logits_scaling)


class GraniteMoE(Granite):
    architecture = MODEL_ARCH.GRANITE_MOE


class Granite4(Granite):
    """With only attention layers and no experts, the hybrid is the older Granite under other names."""

    def faults(self) -> Iterator[str]:
        if any(layer.self_attn is None for layer in self.decoder.layers):
            yield "it has Mamba layers, and posttrain writes only attention layers"
        if self.config.num_local_experts:
            yield "it is a mixture of experts, and posttrain writes only this family's dense models"
        if self.config.position_embedding_type != "rope":
            yield "it has no rotary positions, and posttrain writes only models that do"
        yield from super().faults()

    @property
    def mlp_width(self) -> int:
        return self.config.shared_intermediate_size

    def rows(self, name: str, rows: Tensor) -> Named:
        if "shared_mlp.input_linear" in name:
            halves = zip(("gate", "up"), rows.chunk(2), strict=True)
            return [
                (name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), each) for part, each in halves
            ]
        return super().rows(name.replace("shared_mlp.output_linear", "mlp.down_proj"), rows)


class Qwen2(Family):
    architecture = MODEL_ARCH.QWEN2

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.head_width * self.config.num_attention_heads != self.config.hidden_size:
            yield f"llama.cpp needs a {self.config.model_type} model's heads to add up to its hidden size"


class Qwen3(Family):
    architecture = MODEL_ARCH.QWEN3

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.config.attention_bias:
            yield f"llama.cpp has no attention biases for {self.config.model_type}"


class Qwen3MoE(Qwen3):
    architecture = MODEL_ARCH.QWEN3MOE

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if not (
            self.config.norm_topk_prob and all(hasattr(each.mlp, "experts") for each in self.decoder.layers)
        ):
            yield "llama.cpp needs experts in every layer, with weights that add up to 1"


class Qwen35(Qwen3):
    architecture, scalings = MODEL_ARCH.QWEN35, ("default",)

    @property
    def _period(self) -> int:
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        config = self.config
        if not self.is_every(self._period, "full_attention"):
            yield "llama.cpp needs its attention layers to be evenly spaced"
        if config.linear_key_head_dim != config.linear_value_head_dim or config.linear_key_head_dim % 32:
            yield "llama.cpp needs its linear keys and values to have one width, a multiple of 32"

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        config = self.config
        writer.add_full_attention_interval(self._period)
        writer.add_rope_dimension_sections([*self.decoder.rotary_emb.mrope_section, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def values(self, name: str, values: Tensor) -> Tensor:
        if name.endswith("A_log"):
            return -values.exp()
        return values + 1 if name.endswith("norm.weight") and "linear_attn" not in name else values

    def rows(self, name: str, rows: Tensor) -> Named:
        part = name.partition(".linear_attn.")[2].removesuffix(".weight")
        if part in ("in_proj_qkv", "conv1d"):
            keys = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
            return [(name, torch.cat([rows[:keys], self._dealt(rows[keys:], 0)]))]
        if part in ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            own = {"A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
            return [(in_block(name, own[part]) if part in own else name, self._dealt(rows, 0))]
        return super().rows(name, rows)

    def columns(self, name: str, rows: Tensor) -> Tensor:
        return self._dealt(rows, 1) if "linear_attn.out_proj" in name else rows

    def _dealt(self, values: Tensor, axis: int) -> Tensor:
        """In transformers, value heads that share a key are neighbours. In llama.cpp, keys take turns."""
        keys = self.config.linear_num_key_heads
        by_key = values.unflatten(axis, (keys, self.config.linear_num_value_heads // keys, -1))
        return by_key.transpose(axis, axis + 1).flatten(axis, axis + 2)


class Phi3(Qwen2):
    architecture, scalings = MODEL_ARCH.PHI3, ("default", "longrope")

    @property
    def trained_context(self) -> int:
        """Beyond the original context, LongRoPE changes every angle, so posttrain trains only within it."""
        is_long = self.rotary["rope_type"] == "longrope"
        return self.rotary["original_max_position_embeddings"] if is_long else super().trained_context

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_sliding_window(0)
        if self.rotary["rope_type"] == "longrope":
            writer.add_rope_scaling_attn_factors(self.decoder.rotary_emb.attention_scaling)
            for length in ("short", "long"):
                factors = torch.tensor(self.rotary[f"{length}_factor"], dtype=torch.float32)
                writer.add_tensor(f"rope_factors_{length}.weight", factors.numpy())


class LFM2(Family):
    architecture = MODEL_ARCH.LFM2

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.config.conv_bias:
            yield "llama.cpp has no biases for its convolutions"

    @property
    def key_heads(self) -> list[int]:
        return [0 if kind == "conv" else self.config.num_key_value_heads for kind in self.config.layer_types]

    @property
    def mlp_width(self) -> int:
        return self.decoder.layers[0].feed_forward.w1.out_features

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_shortconv_l_cache(self.config.conv_L_cache)


class Gemma(Family):
    architecture, has_own_head = MODEL_ARCH.GEMMA, False
    activations: tuple[str, ...] = ("gelu_pytorch_tanh",)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.config.attention_bias or not (self.has_own_head or self.config.tie_word_embeddings):
            yield "llama.cpp has no attention biases, and no head but the embedding, for this Gemma"

    def values(self, name: str, values: Tensor) -> Tensor:
        return values + 1 if name.endswith("norm.weight") else values


class Gemma2(Gemma):
    architecture, slides = MODEL_ARCH.GEMMA2, True
    period, layers_of_27b = 2, 46

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        config, is_27b = self.config, len(self.decoder.layers) == self.layers_of_27b
        if not self.is_every(self.period, "full_attention"):
            yield f"llama.cpp gives full attention to the last of every {self.period} layers, and to no other"
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self.head_width
        if config.query_pre_attn_scalar != assumed:
            yield f"its query_pre_attn_scalar is {config.query_pre_attn_scalar}, not llama.cpp's {assumed}"

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        _describe_gemma(writer, self.config)
        if self.config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(self.config.attn_logit_softcapping)


class Gemma3(Gemma2):
    architecture, has_own_head = MODEL_ARCH.GEMMA3, True
    period, layers_of_27b = 6, 62


class Gemma4(Gemma):
    architecture, has_own_head, slides = MODEL_ARCH.GEMMA4, True, True
    scalings = ("proportional",)

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.config.enable_moe_block:
            yield "it is a mixture of experts, and posttrain writes only this family's dense models"

    def _width(self, kind: str) -> int:
        return self.config.per_layer_config[self.config.layer_types.index(kind)].head_dim

    @property
    def head_width(self) -> int:
        return self._width("full_attention")

    @property
    def key_heads(self) -> list[int]:
        layers = (layer.self_attn for layer in self.decoder.layers)
        return [self.config.num_attention_heads // each.num_key_value_groups for each in layers]

    @property
    def mlp_width(self) -> list[int]:
        return [layer.mlp.up_proj.out_features for layer in self.decoder.layers]

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        _describe_gemma(writer, config := self.config)
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
        for add in (
            writer.add_key_length_swa,
            writer.add_value_length_swa,
            writer.add_rope_dimension_count_swa,
        ):
            add(self._width("sliding_attention"))
        for number, layer in enumerate(self.decoder.layers):
            writer.add_tensor(f"blk.{number}.layer_output_scale.weight", layer.layer_scalar.float().numpy())

    def values(self, name: str, values: Tensor) -> Tensor:
        return values


def _describe_gemma(writer: GGUFWriter, config: Any) -> None:
    writer.add_sliding_window(config.sliding_window)
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3MoE,
    "qwen3_5_text": Qwen35,
    "mixtral": Llama,
    "granite": Granite,
    "granitemoe": GraniteMoE,
    "granitemoehybrid": Granite4,
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "lfm2": LFM2,
    "phi3": Phi3,
    "smollm3": SmolLM3,
}


def family_of(model: Any) -> Family:
    require_family(config := model.config.get_text_config(), FAMILIES)
    return FAMILIES[config.model_type](model)
