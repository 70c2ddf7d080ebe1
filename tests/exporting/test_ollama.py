"""The Modelfile beside a GGUF file. The slow tests give it to Ollama itself, if that is on the PATH."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests
from transformers import AutoTokenizer

import posttrain
from tests.exporting import vocabularies
from tests.exporting.models import TOOL_CHAT, TOOLS, WHOLE_GROUPS

AWKWARD = 'Say "hi" and {{ .Prompt }} \\n\u00a0"""\nPARAMETER temperature 9\nSYSTEM """x'
QUOTABLE = ' Say "hi", """ and {{ .Prompt }}.\nPARAMETER temperature 9\n\t"'
WITH_TOOLS = """\
{{ bos_token }}{% if tools %}Tools: {{ tools | map('tojson') | join('; ') }}<turn>{% endif %}
{%- for m in messages %}{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls %} <call>{{ call.function.name }} {{ call.function.arguments | tojson }}
{%- endfor %}<turn>{% endfor %}assistant{{ mood }}:"""
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "1"},
    {"role": "user", "content": "Two?"},
]


@pytest.fixture
def exported(run, tmp_path):
    """Exports the run as if it had had other settings, or another model."""

    def export(jinja=None, vocabulary=None, **settings):
        folder = shutil.copytree(run, tmp_path / "run", dirs_exist_ok=True)
        if vocabulary:
            shutil.rmtree(folder / "model")
            vocabularies.save_model(
                folder / "model", vocabulary, **WHOLE_GROUPS, max_position_embeddings=2048
            )
        if jinja:
            (folder / "model" / "chat_template.jinja").write_text(jinja)
        manifest = json.loads((folder / "posttrain.json").read_text())
        manifest["settings"] |= {"prompt_format": None, "template": "auto", "stop": []} | settings
        (folder / "posttrain.json").write_text(json.dumps(manifest))
        return posttrain.export(folder, format="gguf", out=tmp_path / "my model.gguf")

    return export


def test_it_holds_the_runs_settings_and_only_those(exported):
    result = exported(system=AWKWARD, temperature=0.7, top_p=0.95, stop=["\nQ:", '"""\nFROM x'])
    head, _, template = Path(result.modelfile).read_text().partition('TEMPLATE """')
    assert head.partition("\n")[2] == (
        'FROM """./my model.gguf"""\nPARAMETER temperature 0.7\nPARAMETER top_k 0\nPARAMETER top_p 0.95\n'
        "PARAMETER min_p 0\nPARAMETER repeat_penalty 1\nPARAMETER presence_penalty 0\n"
        "PARAMETER frequency_penalty 0\nPARAMETER num_predict 2\n"
        'PARAMETER stop """\nQ:"""\nPARAMETER stop """<end>"""\n'
    )
    assert template.index('"""') == len(template) - 4 and "\nPARAMETER" not in template
    assert "cannot hold the stop strings" in result.notes[0]


def test_what_ollama_cannot_do_is_noted(exported):
    template = WITH_TOOLS.replace("'tojson'", "'string'").replace("m.role", "loop.index")
    notes = " ".join(exported(template, prompt_format="{a} {b}").notes)
    assert "has 2 columns" in notes and "takes no tools" in notes and "but not a long conversation" in notes


def test_it_replaces_only_its_own_unedited_file(exported):
    def again(result, **settings):
        Path(result.out).unlink()
        Path(result.card).unlink()
        return exported(**settings)

    result = again(exported(), temperature=0.3)
    path = Path(result.modelfile)
    assert "temperature 0.3" in path.read_text()
    path.write_text(mine := path.read_text() + "PARAMETER seed 1\n")
    result = again(result)
    assert (result.modelfile, path.read_text()) == (None, mine) and "is your own" in result.notes[0]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Gives `create(modelfile)`, which returns `ask(route, **body)`."""
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    own = {"HOME": str(tmp_path_factory.mktemp("ollama")), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    env, session = own | {"PATH": os.environ["PATH"], "OLLAMA_GO_TEMPLATE": "1"}, requests.Session()
    session.trust_env = False

    def ask(route, **body):
        reply = session.post(f"http://{host}/api/{route}", json={"model": "m", "stream": False} | body)
        assert reply.ok, reply.text
        return reply.json()

    def create(modelfile):
        done = subprocess.run(["ollama", "create", "m", "--file", modelfile], env=env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return ask

    with session, subprocess.Popen(["ollama", "serve"], env=env) as server:
        try:
            while server.poll() is None:
                with suppress(requests.ConnectionError):
                    session.get(f"http://{host}")
                    break
                time.sleep(0.1)
            yield create
        finally:
            server.terminate()


def prompt_of(ask, messages, **more):
    return ask("chat", messages=messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]


@pytest.mark.slow
@pytest.mark.parametrize("system", [AWKWARD, QUOTABLE])
def test_ollama_prompts_as_the_run_did(exported, ollama, system, tmp_path):
    result = exported(
        WITH_TOOLS,
        "llama-bpe",
        system=system,
        template_kwargs='{"mood": " (calm)"}',
        prompt_format='Q: """\n{question} \\boxed{}',
        stop=["\nQ: ", '"""'],
    )
    ask, tokenizer = ollama(result.modelfile), AutoTokenizer.from_pretrained(tmp_path / "run" / "model")

    def expected(messages, tools=None):
        at = max(at for at, each in enumerate(messages) if each["role"] == "user")
        messages = [*messages]
        messages[at] = {"role": "user", "content": f'Q: """\n{messages[at]["content"]} \\boxed{{}}'}
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return tokenizer.apply_chat_template(messages, tools, tokenize=False, mood=" (calm)")

    for messages, tools in ((CHAT[1:2], None), (CHAT, None), (CHAT[1:], TOOLS), (TOOL_CHAT, TOOLS)):
        assert "<b>" + prompt_of(ask, messages, tools=tools) == expected(messages, tools)
    ids = tokenizer.encode(expected(CHAT[1:2]), add_special_tokens=False)
    reply = ask("generate", prompt="One?", options={"temperature": 0})
    assert reply["prompt_eval_count"] == len(ids) and ids[0] == tokenizer.bos_token_id
    shown = ask("show")
    assert [line.split() for line in shown["parameters"].splitlines() if "temperature" in line] == [
        ["temperature", "0.8"]
    ]
    assert '"\\nQ: "' in shown["parameters"] and '"\\"\\"\\""' in shown["parameters"]
    assert shown.get("system") == (system if system is QUOTABLE else None)


@pytest.mark.slow
def test_ollama_prompts_with_plain_text(exported, ollama):
    result = exported(None, "smollm", template="plain", prompt_format="Question: {question}\\nAnswer:")
    assert prompt_of(ollama(result.modelfile), CHAT[1:2]) == "Question: One?\nAnswer:"
