"""Sets the GGUF file of a `posttrain quantize` run beside other Q4_0 files of its model, in llama.cpp.

The peers calibrate on the same kind of text as the run, and on no less. llama.cpp's programs must be on the
PATH, and AutoRound is compared if `auto-round` is too.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import posttrain
from benchmarks.markdown import table
from posttrain.data import Conversations
from posttrain.exporting.gguf import write_gguf
from posttrain.exporting.gguf_vocabulary import Vocabulary
from posttrain.model import ModelSource
from posttrain.quant import FULL_PRECISION
from posttrain.runs import trained_settings

CONTEXT = 256


def run(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def replies(settings, data, tokens, out):
    """Returns the original model's conversations on the prompts of `data`, about `tokens` long in all."""
    given = {"model": settings["model"], "max_new_tokens": settings["max_new_tokens"], "temperature": 1.0}
    posttrain.generate(**given, data=data, out=out, limit=tokens // settings["max_new_tokens"] + 8)
    return [json.loads(line)["messages"] for line in out.read_text().splitlines()]


def contenders(options, settings, folder):
    """Yields each name and file. Every head is Q8_0."""
    model, tokens = settings["model"], settings["calibration_tokens"]
    source, original = ModelSource(model), folder / "original.gguf"
    chats = replies(settings, settings["data"], tokens, folder / "calibration.jsonl")
    texts = [source.tokenizer.hf.apply_chat_template(each, tokenize=False) for each in chats]
    (folder / "calibration.txt").write_text("".join(texts))

    ours = {"format": "gguf", "quant": "w4a8", "round_embedding": True}
    yield "Plain rounding", posttrain.export(model, out=folder / "plain.gguf", **ours).out
    matrix, file = folder / "imatrix.gguf", folder / "llama.gguf"
    text = ("-f", folder / "calibration.txt", "--parse-special", "--no-ppl")
    run("llama-imatrix", "-m", original, *text, "-c", CONTEXT, "-o", matrix, "-t", torch.get_num_threads())
    head = ("--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0")
    run("llama-quantize", "--imatrix", matrix, "--pure", *head, original, file, "Q4_0")
    yield "`llama-quantize`, with an importance matrix", file
    if shutil.which("auto-round"):
        ids = source.tokenizer.hf.encode("".join(texts))
        rows = [source.tokenizer.hf.decode(ids[at : at + CONTEXT + 8]) for at in range(0, len(ids), CONTEXT)]
        (folder / "calibration.json").write_text(json.dumps(rows[:-1]))
        data = ("--dataset", folder / "calibration.json", "--seqlen", CONTEXT, "--nsamples", len(rows) - 1)
        work = ("--iters", options.auto_round_iters, "--format", "gguf:q4_0", "--device", "cpu")
        run("auto-round", "--model", model, *data, *work, "--output_dir", folder / "auto-round")
        yield (
            f"AutoRound, {options.auto_round_iters} iterations",
            next((folder / "auto-round").rglob("*.gguf")),
        )
    for number, each in enumerate(options.runs):
        steps = trained_settings(each)["steps"]
        file = posttrain.export(each, out=folder / f"ours-{number}.gguf", **ours).out
        yield f"`posttrain quantize --steps {steps}`", file


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", help="folders of `posttrain quantize`, on one model and one --data")
    add("--held-out", required=True, help="prompts of the calibration's kind, which the original answers")
    add("--other", required=True, help="conversations of another kind")
    add("--tokens", type=int, default=6144, help="of each text; llama.cpp scores half of them")
    add("--auto-round-iters", type=int, default=0, help="AutoRound's tuning; its makers advise 0 for GGUF")
    options = parser.parse_args(argv)
    settings, rows = trained_settings(options.runs[0]), []
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), ModelSource(settings["model"])
        write_gguf(source.load(), Vocabulary(source.tokenizer), FULL_PRECISION, folder / "original.gguf")
        chats = {
            "Own kind": replies(settings, options.held_out, options.tokens, folder / "held-out.jsonl"),
            "Other text": [
                each.messages for each in Conversations(options.other) if hasattr(each, "messages")
            ],
        }

        def measure(file, kind, *flags):
            text = ("-f", folder / f"{kind}.txt", "-c", CONTEXT, "--chunks", options.tokens // CONTEXT)
            logits = ("--kl-divergence-base", folder / f"{kind}.logits", *flags)
            return run(
                "llama-perplexity", "-m", file, *text, *logits, "-b", 512, "-t", torch.get_num_threads()
            )

        for kind, each in chats.items():
            # llama-perplexity reads no special tokens, so these are plain text, without the system turn.
            turns = (turn["content"] for chat in each for turn in chat if turn["role"] != "system")
            (folder / f"{kind}.txt").write_text("\n\n".join(turns))
            measure(folder / "original.gguf", kind)
        for contender, file in contenders(options, settings, folder):
            row = {"Q4_0 file": contender, "MB": f"{Path(file).stat().st_size / 1e6:.0f}"}
            for kind in chats:
                found = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", measure(file, kind, "--kl-divergence"))
                row[kind] = f"{float(found[1]):.4f} ± {float(found[2]):.4f}"
            print(*row.values(), file=sys.stderr, flush=True)
            rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    main()
