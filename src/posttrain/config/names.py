"""Says what to write in place of an unknown setting, which may be a typo or one of TRL's names."""

import difflib
from collections.abc import Callable, Collection
from typing import NamedTuple


class Counterpart(NamedTuple):
    ours: tuple[str, ...]
    """Our settings for the same thing. The first that the command has is suggested."""
    note: str = ""
    """How the meaning differs, or else why there is no such setting."""


def _use(*ours: str, note: str = "") -> Counterpart:
    return Counterpart(ours, note)


_WHOLE_STEP = "Batch sizes are for the whole step, and passes are sized to fit memory."
_NO_ENGINE = _use(note="One copy of the model samples and learns, so there is no engine to set up.")
_OBJECTIVE = _use("objective", note="An objective is one name here, and several settings in TRL.")
_ASSISTANT_ONLY = _use(note="Only the assistant's turns are ever trained on.")
_PACKED = _use(note="Sequences are always packed without padding.")
_LORA = _use("lora_rank", note="It gives adapters to every matrix of the decoder.")
_PRECISION = _use("quant", note="The weights that are trained stay in fp32.")
_NO_QLORA = _use("quant", note="The model itself must be loaded without quantization.")

TRL_NAMES = {
    "model_name_or_path": _use("model"),
    "train_dataset": _use("data", "file"),
    "eval_dataset": _use("eval_data", "data"),
    "reward_funcs": _use("reward"),
    "reward_weights": _use("reward_weight"),
    "environment_factory": _use("environment"),
    "max_tool_calling_iterations": _use("max_turns"),
    "output_dir": _use("out"),
    "max_steps": _use("steps"),
    "num_train_epochs": _use("epochs", "steps", note="Without `epochs`, a run's length is given in steps."),
    "generation_batch_size": _use("prompts_per_step", note="It counts prompts, and not responses."),
    "num_generations": _use("group_size", "samples"),
    "steps_per_generation": _use("updates_per_rollout", note="It counts optimiser steps."),
    "per_device_train_batch_size": _use("batch_size", "prompts_per_step", note=_WHOLE_STEP),
    "gradient_accumulation_steps": _use(note=_WHOLE_STEP),
    "per_device_eval_batch_size": _use(note=_WHOLE_STEP),
    "max_completion_length": _use("max_new_tokens"),
    "max_length": _use("max_tokens", "max_new_tokens"),
    "learning_rate": _use("lr"),
    "lr_scheduler_type": _use("schedule"),
    "optim": _use("optimizer"),
    "beta": _use("kl"),
    "epsilon": _use("clip_low"),
    "epsilon_high": _use("clip_high"),
    "delta": _use("dual_clip"),
    "mask_truncated_completions": _use("mask_cut_off"),
    "loss_type": _OBJECTIVE,
    "scale_rewards": _OBJECTIVE,
    "importance_sampling_level": _OBJECTIVE,
    "vllm_importance_sampling_mode": _use("correction", note="It is needed only when `align` is off."),
    "use_peft": _LORA,
    "peft_config": _LORA,
    "lora_r": _use("lora_rank"),
    "eval_steps": _use("eval_every"),
    "save_steps": _use("checkpoint_every"),
    "shuffle_dataset": _use("shuffle"),
    "chat_template_kwargs": _use("template_kwargs"),
    "report_to": _use("log_to"),
    "bf16": _PRECISION,
    "fp16": _PRECISION,
    "load_in_4bit": _NO_QLORA,
    "load_in_8bit": _NO_QLORA,
    "use_vllm": _NO_ENGINE,
    "vllm_mode": _NO_ENGINE,
    "assistant_only_loss": _ASSISTANT_ONLY,
    "completion_only_loss": _ASSISTANT_ONLY,
    "packing": _PACKED,
    "padding_free": _PACKED,
    "num_iterations": _use(note="Each response is learnt from once."),
    "entropy_coef": _use(note="There is no entropy bonus."),
    "logging_steps": _use(note="Every step is logged."),
    "resume_from_checkpoint": _use(note="A run resumes when it is given the same `out`."),
    "processing_class": _use(note="In Python, give a loaded model's tokenizer as `tokenizer=`."),
    "callbacks": _use(note="In Python, a trainer calls `on_step=` after each step."),
    "args": _use(note="Give each setting by itself, and not in a config object."),
}
"""The names in TRL's configs and trainers that differ from ours. docs/migrating.md has the same ones."""

_NEAR = 0.75


def advice_on(name: str, known: Collection[str], spell: Callable[[str], str]) -> str:
    """`known` are the command's settings, and `spell` writes one as the user would. It may be empty."""
    name = name.lower().replace("-", "_").strip("_")
    if name.startswith("vllm_") and name not in TRL_NAMES:
        name = "use_vllm"
    near = difflib.get_close_matches(name, [*known, *TRL_NAMES], n=1, cutoff=_NEAR)
    if not near:
        return ""
    if near[0] in known:
        return f"Did you mean {spell(near[0])}?"
    ours, note = TRL_NAMES[near[0]]
    if found := next((each for each in ours if each in known), None):
        return f"For TRL's {near[0]}, use {spell(found)}. {note}".strip()
    if ours:
        return f"TRL's {near[0]} is {spell(ours[0])} here, which does not apply to this command."
    return f"There is no setting for TRL's {near[0]}. {note}"
