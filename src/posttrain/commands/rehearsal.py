"""`doctor --full`: a tiny random model samples, learns and resumes, and is held to plain `transformers`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from rich.progress import Progress
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from posttrain.core import progress
from posttrain.model.source import quiet_transformers
from posttrain.policy import Policy
from posttrain.runs.output import StepLog
from posttrain.train.rl import rl

_WORDS = 64
_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_PROMPTS = [" ".join(str(word * 7 % _WORDS) for word in range(length)) for length in (3, 40, 300)]
_TOLERANCES = {"none": 0.001, "w8a16": 0.05, "w4a8": 0.6}
"""How far each scheme's rounding may take the gradient from that in fp32, as a share of its length."""
_STEPS, _STOP = 12, 5


class Finding(NamedTuple):
    text: str
    passed: bool


def rehearse(device: str) -> list[Finding]:
    with TemporaryDirectory() as name, torch.random.fork_rng([]), _quietly():
        model = _save_model(folder := Path(name, "model"))
        findings = [each for quant in _TOLERANCES for each in _compare(model, folder, quant, device)]
        return [*findings, *_train(folder, device)]


@contextmanager
def _quietly() -> Iterator[None]:
    """The runs' progress and advice are about the tiny model, and would only mislead."""
    logger = logging.getLogger("posttrain")
    level = logger.level
    with progress.task("Trying a tiny model"), progress.shown_on(Progress(disable=True)):
        try:
            logger.setLevel(logging.ERROR)
            yield
        finally:
            logger.setLevel(level)


def _save_model(folder: Path) -> Any:
    torch.default_generator.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3Config.from_dict({"vocab_size": _WORDS} | _SHAPE | _HEADS))
    words = Tokenizer(models.WordLevel({str(word): word for word in range(_WORDS)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with quiet_transformers():
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def _compare(model: Any, folder: Path, quant: str, device: str) -> Iterator[Finding]:
    policy = Policy.load(folder, quant, device=device)
    rollouts = policy.sample(_PROMPTS, n=3, max_new_tokens=20)
    scored = torch.cat(policy.logprobs(rollouts, grad=True))
    sampled = torch.tensor([logprob for each in rollouts for logprob in each.logprobs])
    gap = float((scored.detach() - sampled).abs().max())
    yield Finding(f"at --quant {quant}, sampler and learner must agree, and differ by {gap:.2g}.", gap == 0)

    scored.sum().backward()
    model.zero_grad()
    for each in rollouts:
        logits = model(torch.tensor([[*each.prompt_ids, *each.token_ids[:-1]]])).logits[0]
        logprobs = logits[-len(each.token_ids) :].log_softmax(1)
        logprobs.gather(1, torch.tensor(each.token_ids)[:, None]).sum().backward()
    ours, theirs = (_gradient(each) for each in (policy, model))
    error, most = float((ours - theirs).norm() / theirs.norm()), _TOLERANCES[quant]
    text = f"at --quant {quant}, the gradient's relative error is {error:.2g}, and the limit is {most}."
    yield Finding(text, error < most)


def _gradient(model: Any) -> torch.Tensor:
    return torch.cat([each.grad.flatten().cpu() for each in model.parameters()])


def low_words(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The reward is the share of a response's words that are in the first quarter of the vocabulary."""
    return [sum(word < _WORDS // 4 for word in ids) / len(ids) for ids in completion_ids]


def _train(model: Path, device: str) -> Iterator[Finding]:
    job: dict[str, Any] = {"model": str(model), "data": [{"prompt": each} for each in _PROMPTS[:2]]}
    job |= {"reward": f"{__name__}:{low_words.__name__}", "lr": 0.003, "max_new_tokens": 8, "device": device}
    whole, resumed = model.with_name("whole"), model.with_name("resumed")
    for out, steps in ((whole, _STEPS), (resumed, _STOP), (resumed, _STEPS)):
        rl(**job, out=str(out), steps=steps)
    first, *_, last = (line["reward"] for line in StepLog(whole / "metrics.jsonl").read())
    yield Finding(f"RL took a reward from {first:.2f} to {last:.2f}, and should double it.", last > 2 * first)
    one, other = (load_file(each / "model" / "model.safetensors") for each in (whole, resumed))
    gap = max(float((one[name] - other[name]).abs().max()) for name in one)
    yield Finding(f"a resumed run must repeat an unbroken one, and differs by {gap:.2g}.", gap == 0)
