"""What every contender is asked to do, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from posttrain.core.errors import UserError

LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    model: str
    threads: int
    prompts: int = 4
    samples: int = 8
    new_tokens: int = 128
    temperature: float = 0.7
    forced_length: bool = False
    prompt_tokens: int | None = None


VARIANTS = ("standard", "long-responses", "long-prompts", "many-samples")


def vary(standard: Workload, variant: str) -> Workload:
    return {
        "standard": standard,
        "long-responses": replace(standard, new_tokens=1024, forced_length=True),
        "long-prompts": replace(standard, prompt_tokens=512),
        "many-samples": replace(standard, prompts=10 * standard.prompts),
    }[variant]


@dataclass(frozen=True)
class Prompt:
    question: str
    answer: str
    token_ids: list[int]  # of the question inside the chat template

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.question}]


@dataclass(frozen=True)
class Batch:
    """The prompts of one repeat. The repeat's number is also its seed."""

    repeat: int
    prompts: list[Prompt]


@dataclass(frozen=True)
class Timing:
    seconds: float
    completion_tokens: int
    details: dict[str, Any] = field(default_factory=dict)


Record = Callable[[Batch, Timing], None]


def make_batches(
    problems: Sequence[tuple[str, str]], tokenizer: Any, workload: Workload, repeats: int
) -> list[Batch]:
    """Deal (question, answer) pairs out in order, so a repeat has the same prompts in every run."""
    size = workload.prompts
    if len(problems) < size * repeats:
        raise UserError(
            f"{repeats} repeats of {size} prompts need {size * repeats} problems, and the data has "
            f"{len(problems)}. Lower --repeats or --prompts."
        )
    if not tokenizer.chat_template:
        raise UserError(f"{workload.model} has no chat template. Give --model an instruction-tuned model.")

    def prompt(row: int) -> Prompt:
        question, answer = problems[row]
        if workload.prompt_tokens is not None:
            # Each prompt's filler starts at another row, so that no prefix cache can share it.
            filler = [text for text, _ in islice(cycle(problems), row + 1, row + 1 + workload.prompt_tokens)]
            missing = workload.prompt_tokens - len(_chat_ids(tokenizer, f"\n\n{question}"))
            filler_ids = tokenizer.encode(" ".join(filler), add_special_tokens=False, verbose=False)
            question = f"{tokenizer.decode(filler_ids[: max(missing, 0)])}\n\n{question}"
        return Prompt(question, answer, _chat_ids(tokenizer, question))

    return [Batch(i, [prompt(row) for row in range(i * size, (i + 1) * size)]) for i in range(repeats)]


def _chat_ids(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
