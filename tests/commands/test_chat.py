import io
import json
import runpy

import torch
from transformers import AutoTokenizer

import posttrain
from posttrain.cli import main
from posttrain.core.display import printable
from tests import tiny


def test_each_reply_follows_the_history_and_is_printed_as_it_was_drawn(tiny_model, monkeypatch, capfd):
    folder = tiny_model(chat=True)
    words = ["chat", folder, "--quant", "none", "--temperature", "0", "--max-new-tokens", "9"]
    typed = "Forget this\n/clear\nHello\n\nTwo\\\nlines\n/exit\nNever read\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert main([*words, "--json"]) == 0
    messages = json.loads(capfd.readouterr().out)["messages"]
    assert [each["content"] for each in messages[::2]] == ["Hello", "Two\nlines"]
    model, tokenizer = tiny.plain(folder), AutoTokenizer.from_pretrained(folder)
    for at in (1, 3):
        ids = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, return_dict=False)
        drawn = model.generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)[0, len(ids) :]
        assert messages[at]["content"] == tokenizer.decode(drawn, skip_special_tokens=True)

    monkeypatch.setattr("sys.stdin", io.StringIO(typed.partition("/clear\n")[2]))
    assert main(words) == 0
    assert capfd.readouterr().out == "".join(f"{printable(each['content'])}\n" for each in messages[1::2])


def test_an_environment_keeps_its_state_between_messages(tiny_agent, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Go\n" * 6))
    environment = runpy.run_path(f"{tiny_agent}/counter.py")["Counter"]
    messages = posttrain.chat(tiny_agent, environment=environment, max_turns=2, seed=1).messages
    assert [each["content"][:7] for each in messages if each["role"] == "user"] == ["GoReach", *["Go"] * 5]
    total, printed, answered = 0, capsys.readouterr().out, set()
    for at, message in enumerate(messages):
        for call, result in zip(message.get("tool_calls", ()), messages[at + 1 :], strict=False):
            if result["role"] != "tool":
                break
            if result["name"] == "double":
                total += 2 * call["function"]["arguments"]["n"]
                assert result["content"] == str(total) and f"[double] {total}\n" in printed
                answered.add(at)
    assert len(answered) > 1


def test_a_conversation_that_outgrows_the_context_is_refused_in_words(tiny_model, monkeypatch, capfd):
    monkeypatch.setattr("sys.stdin", io.StringIO("word " * 100))
    assert main(["chat", tiny_model(chat=True)]) == 2
    assert "256" in capfd.readouterr().err
