"""The recipes' commands run as they are printed, on tiny models and for fewer steps."""

import io
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import posttrain
from posttrain.cli import main
from posttrain.exporting import llama_server
from tests import tiny
from tests.exporting import vocabularies
from tests.exporting.models import WHOLE_GROUPS
from tests.model.test_real_templates import FOLDER

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
HAS_LLAMA_CPP = bool(shutil.which(llama_server.PROGRAM))
SHORTER = {
    "sft": "--epochs 1",
    "rl": "--steps 1 --prompts-per-step 1 --group-size 2 --max-new-tokens 4 --eval-limit 2",
    "export": "--check-limit 2" if HAS_LLAMA_CPP else "",
    "generate": "--limit 2 --max-new-tokens 4",
    "chat": "--max-new-tokens 4",
}


@pytest.fixture
def follow(tmp_path, monkeypatch, capfd):
    """Runs the commands of the recipe that begins with `cd examples/NAME`, and returns their names."""
    model = vocabularies.save_model(tmp_path / "model", "qwen2", **WHOLE_GROUPS, max_position_embeddings=4096)
    template = (FOLDER / "qwen2_5.jinja").read_text()
    AutoTokenizer.from_pretrained(model, chat_template=template).save_pretrained(model)

    def run(name):
        [block] = re.findall(
            rf"```sh\ncd examples/{name}\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S
        )
        monkeypatch.chdir(shutil.copytree(ROOT / "examples" / name, tmp_path / name))
        monkeypatch.syspath_prepend(tmp_path / name)
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
        for config in Path().glob("*.toml"):
            config.write_text(re.sub(r'model = "(?!runs).*"', f'model = "{model}"', config.read_text()))
        lines = block if HAS_LLAMA_CPP else block.replace("--check test.jsonl", "")
        (_, script), *commands = (shlex.split(line, comments=True) for line in lines.splitlines())
        runpy.run_path(script)
        for _, *words in commands:
            assert main([*words, *SHORTER[words[0]].split()]) == 0, capfd.readouterr().err
        return [words[1] for words in commands]

    return run


def test_the_orders_recipe(follow):
    assert follow("orders") == ["sft", "rl", "export", "generate"]
    rewards, right = runpy.run_path("rewards.py"), tiny.lines_of("test.jsonl")[0]["completion"]
    texts = [right, json.dumps(json.loads(right) | {"city": "Rome"}), right.replace("item", "thing"), "[]"]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert rewards["follows_schema"](completions) == [1, 1, 0, 0]
    assert rewards["right_fields"](completions, [right] * 4) == [1, 0.75, 0, 0]


def test_the_agent_recipe(follow, monkeypatch):
    assert follow("agent") == ["rl", "export", "chat"]
    if not HAS_LLAMA_CPP:
        return

    def perfect(server, messages, *_, **__):
        """Stands for a model in llama.cpp that makes both calls, and then answers."""
        asked, last = messages[0]["content"], messages[-1]["content"]
        if len(messages) == 5:
            return {"role": "assistant", "content": f"Room {last}."}
        if len(messages) == 1:
            tool, name = (
                "colleagues",
                next(each for each in runpy.run_path("tools.py")["NAMES"] if each in asked),
            )
        else:
            tool, name = "room_of", re.search(rf"{re.search('manager|mentor', asked)[0]}': '(.*?)'", last)[1]
        call = {"type": "function", "function": {"name": tool, "arguments": json.dumps({"name": name})}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    monkeypatch.setattr(llama_server.LlamaServer, "chat", perfect)
    posttrain.rl(
        config="runs/agent/config.toml", out="runs/long", max_new_tokens=700, eval_data=None, eval_limit=None
    )
    check = posttrain.export(
        "runs/long", format="gguf", out="long.gguf", check="test.jsonl", check_limit=2
    ).check
    assert (check.policy, check.export) == (0, 1.5)
