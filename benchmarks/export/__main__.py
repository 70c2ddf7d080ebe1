"""Exports a run of `posttrain rl` at several schemes, and sets llama.cpp and transformers beside the policy.

The llama.cpp rows are those of `posttrain export --check`, but against the policy at each row's own scheme.
They need `llama-server` on the PATH.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import posttrain
from benchmarks import markdown
from posttrain.evaluation.problems import Task
from posttrain.exporting.check import Checker, read_as_trained
from posttrain.model import ModelSource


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
        for compare, schemes in ((_in_llama_cpp, options.gguf), (_in_transformers, options.compressed)):
            rows = []
            for quant in schemes:
                with tempfile.TemporaryDirectory() as folder:
                    rows.append(compare(options, quant, Path(folder)))
            if rows:
                print(markdown.table(rows), end="\n\n", flush=True)
    except posttrain.UserError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


def _in_llama_cpp(options: argparse.Namespace, quant: str, folder: Path) -> dict[str, str]:
    with closing(Checker(options.run, options.data, options.limit, program=None)) as checker:
        checker.pose(ModelSource(options.run), quant)
        file = posttrain.export(options.run, format="gguf", quant=quant, out=folder / "model.gguf")
        check = checker.compare(file.out, file.adapter)
    return {
        "Scheme": quant,
        "File": f"{file.weights}, {file.bytes / 1e6:.0f} MB",
        f"The policy's {check.measure}": f"{check.policy:.3f}",
        "llama.cpp's": f"{check.export:.3f}",
        "Same prompt ids": f"{check.same_prompts} of {check.rows}",
        "Same response": f"{check.same_responses} of {check.rows}",
        "Mean log-probability gap": f"{check.mean_gap:.3f}",
        "Verdict": check.verdict,
    }


@torch.no_grad()
def _in_transformers(options: argparse.Namespace, quant: str, folder: Path) -> dict[str, str]:
    file = posttrain.export(options.run, format="compressed-tensors", quant=quant, out=folder / "m")
    model = AutoModelForCausalLM.from_pretrained(file.out, dtype=torch.float32)
    policy = posttrain.Policy.load(options.run, quant)
    settings, rows = read_as_trained(options.run, options.data, min(options.limit, 8))
    prompts = [each.prompt for each in Task.of(rows, policy.tokenizer, settings).problems]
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
        "Scheme": quant,
        "Folder": f"{file.weights}, {file.bytes / 1e6:.0f} MB",
        "Weights equal to the kernels'": (
            f"{sum(int(each.sum()) for each in equal):,} of {sum(each.numel() for each in equal):,}"
        ),
        "Largest log-probability gap": f"{max(gaps):.1e}, over {len(gaps)} tokens",
    }


if __name__ == "__main__":
    sys.exit(main())
