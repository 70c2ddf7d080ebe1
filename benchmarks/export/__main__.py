"""Exports a run of `posttrain rl`, and sets llama.cpp and transformers beside `posttrain eval`.

llama.cpp is given text, so the file's tokenizer and chat template are tested with its weights. It needs
`llama-server` on the PATH.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import requests
import torch
from transformers import AutoModelForCausalLM

import posttrain
from benchmarks import markdown
from benchmarks.export import llama_server
from posttrain.config import EvalSettings
from posttrain.config.base import with_defaults
from posttrain.core.statistics import with_interval
from posttrain.evaluation.problems import PosedProblem, Task, read_problems
from posttrain.model import ModelSource
from posttrain.runs import trained_settings

_AS_TRAINED = ("column", "template", "prompt_format", "match", "max_new_tokens", "stop")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("run", help="a run folder, such as the demo's")
    add("--data", default="builtin:arithmetic", help="held-out problems")
    add("--limit", type=int, default=100, help="problems")
    add("--gguf", nargs="*", default=["w8a16", "w4a8"], help="schemes for llama.cpp")
    add("--compressed", nargs="*", default=["w8a16", "w4a16"], help="schemes for transformers")
    options = parser.parse_args(argv)
    try:
        if options.gguf and not shutil.which(llama_server.PROGRAM):
            raise posttrain.UserError(f"{llama_server.PROGRAM} is not on the PATH. Install llama.cpp.")
        trained = trained_settings(options.run)
        posed = {name: trained[name] for name in _AS_TRAINED if name in trained}
        settings = EvalSettings(model=options.run, data=options.data, limit=options.limit, **posed)
        data = read_problems(settings, options.data, "test")
        settings = with_defaults(settings, data.defaults)
        items = Task.of(data, ModelSource(options.run).tokenizer, settings).problems
        for compare, schemes in ((_in_llama_cpp, options.gguf), (_in_transformers, options.compressed)):
            rows = []
            for quant in schemes:
                with tempfile.TemporaryDirectory() as folder:
                    rows.append(compare(settings.model_copy(update={"quant": quant}), items, Path(folder)))
            if rows:
                print(markdown.table(rows), end="\n\n", flush=True)
    except (posttrain.UserError, requests.RequestException) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


def _in_llama_cpp(settings: EvalSettings, items: list[PosedProblem], folder: Path) -> dict[str, str]:
    saved = folder / "responses.jsonl"
    ours = posttrain.eval(**settings.model_dump(exclude_unset=True), responses=saved)
    expected = [json.loads(line)["response"] for line in saved.read_bytes().splitlines()]
    file = posttrain.export(settings.model, format="gguf", quant=settings.quant, out=folder / "model.gguf")
    greedy = {"temperature": 0, "n_predict": settings.max_new_tokens, "stop": settings.stop}
    same_ids = same_text = correct = 0
    context = max(len(item.prompt_ids) for item in items) + settings.max_new_tokens + 1
    with llama_server.serving(Path(file.out), torch.get_num_threads(), context) as ask:
        for item, response in zip(items, expected, strict=True):
            is_text = isinstance(item.prompt, str)
            prompt = item.prompt if is_text else ask("apply-template", messages=item.prompt)["prompt"]
            same_ids += ask("tokenize", content=prompt, add_special=True)["tokens"] == item.prompt_ids
            text = ask("completion", prompt=prompt, cache_prompt=False, **greedy)["content"]
            same_text += text.strip() == response.strip()
            correct += item.grade(text).correct
    accuracy = correct / len(items)
    return {
        "Scheme": settings.quant,
        "File": f"{file.weights}, {file.bytes / 1e6:.0f} MB",
        "`posttrain eval`": with_interval(ours.accuracy, ours.interval),
        "llama.cpp": f"{accuracy:.1%}",
        "Within": "yes" if ours.interval[0] <= accuracy <= ours.interval[1] else "NO",
        "Same prompt ids": f"{same_ids} of {len(items)}",
        "Same response": f"{same_text} of {len(items)}",
    }


@torch.no_grad()
def _in_transformers(settings: EvalSettings, items: list[PosedProblem], folder: Path) -> dict[str, str]:
    file = posttrain.export(
        settings.model, format="compressed-tensors", quant=settings.quant, out=folder / "m"
    )
    model = AutoModelForCausalLM.from_pretrained(file.out, dtype=torch.float32)
    policy = posttrain.Policy.load(settings.model, settings.quant)
    prompts = [item.prompt for item in items[:8]]
    gaps = []
    for each in policy.sample(prompts, max_new_tokens=settings.max_new_tokens, stop=settings.stop):
        logits = model(torch.tensor([each.prompt_ids + each.token_ids])).logits[0, len(each.prompt_ids) - 1 :]
        theirs = logits.log_softmax(1)[range(len(each.token_ids)), each.token_ids]
        gaps += (theirs - torch.tensor(each.logprobs)).abs().tolist()

    network, equal = policy.network, []
    names = {id(weight): name for name, weight in network.weights.items()}
    for matrix in network.matrices:  # the first forward pass has decompressed theirs
        theirs = torch.cat([model.get_parameter(names[id(weight)]) for weight in matrix.weights])
        equal.append(theirs == network.backend.unpack(matrix.packed(policy.scheme), 0).cpu())
    return {
        "Scheme": settings.quant,
        "Folder": f"{file.weights}, {file.bytes / 1e6:.0f} MB",
        "Weights equal to the kernels'": (
            f"{sum(int(each.sum()) for each in equal):,} of {sum(each.numel() for each in equal):,}"
        ),
        "Largest log-probability gap": f"{max(gaps):.1e}, over {len(gaps)} tokens",
    }


if __name__ == "__main__":
    sys.exit(main())
