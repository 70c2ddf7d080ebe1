"""Who takes part, and whom each is compared with."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

from benchmarks.speed.machine import Machine
from posttrain.core.errors import UserError


@dataclass(frozen=True)
class Contender:
    """`function(workload, batches, record, **options)` records one Timing a batch."""

    name: str  # TASK/WHO
    function: str  # MODULE:NAME, imported only by the process that runs it
    modules: tuple[str, ...]  # what must be installed; a new version of any makes old results stale
    options: dict[str, Any] = field(default_factory=dict)
    against: tuple[str, ...] = ()
    prepare: str | None = None  # called with (workload, **options) first, so its memory is not counted

    @property
    def task(self) -> str:
        return self.name.partition("/")[0]

    def reason_to_skip(self, machine: Machine) -> str | None:
        if missing := [module for module in self.modules if find_spec(module) is None]:
            return f"not installed: {', '.join(missing)}"
        if self.options.get("precision") == "bf16" and not machine.has_bf16:
            return "the processor has no bf16 units"
        return None


def _ours(name: str, against: tuple[str, ...], **options: Any) -> Contender:
    task = name.partition("/")[0]
    others = tuple(other for other in against if other != name)
    return Contender(
        name, f"{__package__}.ours:{task}", ("posttrain", "torch", "transformers"), options, others
    )


def _generate(precision: str) -> Contender:
    modules = ("torch", "transformers")
    return Contender(
        f"sample/generate-{precision}",
        f"{__package__}.peer_generate:sample",
        modules,
        {"precision": precision},
    )


def _llama_cpp(quant: str) -> Contender:
    name, modules = f"decode/llama.cpp-{quant}", ("llama_cpp", "gguf")
    return Contender(
        name,
        f"{__package__}.peer_llama_cpp:decode",
        modules,
        {"quant": quant},
        prepare=f"{__package__}.peer_llama_cpp:prepare",
    )


def _trl(precision: str) -> Contender:
    modules = ("trl", "datasets", "torch", "transformers")
    return Contender(
        f"step/trl-{precision}", f"{__package__}.peer_trl:step", modules, {"precision": precision}
    )


_SAMPLERS = ("sample/generate-fp32", "sample/generate-bf16", "sample/none")
_TRAINERS = ("step/trl-fp32", "step/trl-bf16")
_ON_EQUAL_WORK = (*_TRAINERS, "step/none-every-group")

CONTENDERS = (
    _generate("fp32"),
    _generate("bf16"),
    *(_ours(f"sample/{q}", _SAMPLERS, quant=q) for q in ("none", "w8a16", "w4a16", "w8a8", "w4a8")),
    _llama_cpp("Q8_0"),
    *(_ours(f"decode/{q}", ("decode/llama.cpp-Q8_0",), quant=q) for q in ("w8a16", "w8a8")),
    _llama_cpp("Q4_0"),
    _ours("decode/w4a8", ("decode/llama.cpp-Q4_0",), quant="w4a8"),
    _trl("fp32"),
    _trl("bf16"),
    *(_ours(f"step/{q}", _TRAINERS, quant=q) for q in ("none", "w8a16", "w4a8")),
    _ours("step/lean", _TRAINERS, quant="w8a16", keep_activations=False, micro_batch_tokens=512),
    # Which groups have signal is luck, so schemes are compared with each other on equal work.
    *(
        _ours(f"step/{q}-every-group", _ON_EQUAL_WORK, quant=q, train_every_group=True)
        for q in ("none", "w8a16", "w4a8")
    ),
)


def select(patterns: list[str]) -> list[Contender]:
    """The contenders whose names match any of the shell-style patterns, in their usual order."""
    names = [contender.name for contender in CONTENDERS]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UserError(f"No contender matches {pattern!r}. Choose from: {', '.join(names)}.")
    return [each for each in CONTENDERS if any(fnmatchcase(each.name, pattern) for pattern in patterns)]
