"""Writes an Ollama Modelfile that prompts and samples as the run did.

Ollama takes a Go template, and a chat template is a Jinja program that we cannot translate. So we render
conversations of marker words, and read off the text that lies between one kind of turn and the next. The Go
template writes those same texts. What it would get wrong on a longer conversation becomes a note.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from uuid import uuid4

from posttrain.data import UnusableRow
from posttrain.data.prompts import PromptFormat
from posttrain.model import Template, Tokenizer
from posttrain.model.turns import Rendering

Joints = dict[tuple[str, str], str]
"""It holds the text between two kinds of turn. A conversation runs from `start` to `end`."""

_MARK = f"m{uuid4().hex}"
_TEXT, _NAME, _ARGUMENTS, _TOOL = (f"{_MARK}{name}" for name in ("text", "name", "arguments", "tool"))
_MARKER_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": _TOOL,
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "b"}},
            "required": ["a"],
        },
    },
}
_MARKER_CALL = {"type": "function", "function": {"name": _NAME, "arguments": {"a": _ARGUMENTS}}}

# A `call` is an assistant turn that calls tools. The first chat that has a pair of turns gives their joint.
_USUAL_CHATS = {"system user": "a system turn", "user assistant user": "earlier turns"}
_ODD_CHATS = ("assistant user", "system assistant user", "user assistant system user", "user system user")
_LONG_CHAT = "system user assistant user assistant user"
_TOOL_CHATS = ("user", *_USUAL_CHATS, "user call tool", "user call tool tool call tool assistant user")
_ODD_TOOL_CHATS = (*_ODD_CHATS, "user call tool user", "user call user")
_LONG_TOOL_CHAT = "system user call tool assistant user call tool tool"

# Ollama's own `json` leaves out the spaces that Jinja's `tojson` writes, so these spell the JSON out.
_GO_JSON = """\
{{- define "value" }}{{ $type := printf "%T" . }}
  {{- if eq $type "string" }}{{ printf "%q" . }}
  {{- else if eq $type "[]interface {}" "[]string" }}[
    {{- range $i, $each := . }}{{ if $i }}, {{ end }}{{ template "value" $each }}{{ end }}]
  {{- else if eq $type "map[string]interface {}" "template.templateArgs" }}{{ "{" }}{{ $comma := "" }}
    {{- range $key, $each := . }}{{ $comma }}{{ $comma = ", " }}
      {{- printf "%q" $key }}: {{ template "value" $each }}{{ end }}}
  {{- else }}{{ json . }}{{ end }}{{ end }}
{{- define "property" }}{"type": {{ json .Type }}
  {{- if .Items }}, "items": {{ template "value" .Items }}{{ end }}
  {{- if .Enum }}, "enum": {{ template "value" .Enum }}{{ end }}
  {{- if .Description }}, "description": {{ printf "%q" .Description }}{{ end }}}{{ end }}
{{- define "tool" }}{"type": "function", "function": {"name": {{ printf "%q" .Name }}
  {{- ", " }}"description": {{ printf "%q" .Description }}, "parameters": {"type": "object", "properties":
  {{- " {" }}{{ $comma := "" }}{{ range $key, $each := .Parameters.Properties }}{{ $comma }}
    {{- $comma = ", " }}{{ printf "%q" $key }}: {{ template "property" $each }}{{ end }}}
  {{- with .Parameters.Required }}, "required": {{ template "value" . }}{{ end }}}}}{{ end }}
"""
_GO_TURNS = """\
{{- $asked := 0 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $asked = $i }}{{ end }}{{ end }}
{{- $before := "start" }}
{{- range $i, $m := .Messages }}
  {{- $turn := $m.Role }}{{ if $m.ToolCalls }}{{ $turn = "call" }}{{ end }}
  {{- $pair := print $before " " $turn }}{{ $before = $turn }}
@JOINTS
  {{- if and (eq $i $asked) (eq $turn "user") }}@QUESTION{{ else }}{{ $m.Content }}{{ end }}@CALLS
{{- end }}
{{- $pair := print $before " end" }}
@ENDINGS"""


class _Inexpressible(Exception):
    """The chat template does something that texts between turns cannot describe."""


class Modelfile:
    def __init__(self, tokenizer: Tokenizer, prompting: Mapping[str, Any], run: Mapping[str, Any]) -> None:
        """`prompting` is how the model is to be prompted, and `run` holds all of its run's settings."""
        self._tokenizer, self._template = tokenizer, Template.of(tokenizer, prompting)
        # Only RL teaches a model to finish within its limit. The other trainers' limits just save time.
        self._max_new_tokens = run.get("max_new_tokens") if "group_size" in run else None
        self._system = prompting.get("system")
        self._kwargs = json.loads(prompting.get("template_kwargs") or "{}")
        self.notes: list[str] = []
        self._directives = [f"PARAMETER stop {_quoted(stop)}" for stop in self._stops(run.get("stop") or ())]
        try:
            self._directives += self._prompting(self._question(prompting.get("prompt_format")))
        except (_Inexpressible, UnusableRow):
            self.notes.append(
                "The Modelfile has no TEMPLATE, as the chat template does not show a user's words as they "
                "are. Send Ollama finished prompts, with `raw`."
            )

    def text(self, gguf_name: str, generation: Any, adapter_name: str | None = None) -> str:
        """`generation` is the model's `GenerationConfig`. Every cut and penalty is set, even if it is off."""
        parameters = {
            "temperature": _given(generation.temperature, 1) if generation.do_sample else 0,
            "top_k": _given(generation.top_k, 0),
            "top_p": _given(generation.top_p, 1),
            "min_p": _given(generation.min_p, 0),
            "repeat_penalty": _given(generation.repetition_penalty, 1),
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "num_predict": _given(self._max_new_tokens, -1),
        }
        settings = [f"PARAMETER {name} {value}" for name, value in parameters.items()]
        adapter = [f"ADAPTER {_quoted(f'./{adapter_name}')}"] if adapter_name else []
        return "\n".join([f"FROM {_quoted(f'./{gguf_name}')}", *adapter, *settings, *self._directives, ""])

    def _question(self, prompt_format: str | None) -> str:
        """Returns the last user turn, with a marker for the words that the user types."""
        if not prompt_format:
            return _TEXT
        format = PromptFormat(prompt_format)
        if len(format.fields) == 1:
            return format.fill({format.fields[0]: _TEXT})
        self.notes.append(
            f"The run's --prompt-format has {len(format.fields)} columns, and Ollama takes one message. "
            "The Modelfile leaves the format out, so fill it in yourself."
        )
        return _TEXT

    def _stops(self, stops: Sequence[str]) -> list[str]:
        ends = sorted(filter(self._tokenizer.knows, self._tokenizer.stop_ids))
        every = dict.fromkeys([*stops, *(self._tokenizer.decode([end], special=True) for end in ends)])
        if left_out := [stop for stop in every if not is_quotable(stop)]:
            self.notes.append(
                f"A Modelfile cannot hold the stop strings {left_out}. Send them with requests."
            )
        return [stop for stop in every if stop and is_quotable(stop)]

    def _prompting(self, question: str) -> list[str]:
        """Returns the TEMPLATE directive, and SYSTEM where it can hold the run's system turn."""
        posed = self._template.prompt(question)
        self._is_text = isinstance(posed.prompt, str)
        if posed.prompt == question:  # A format that spells the chat template out gets no system turn.
            self._system = None
        joints = self._joints("user")
        opening, closing = joints["start", "user"], joints["user", "end"]
        alone = self._render([{"role": "user", "content": question}])
        if not (alone.startswith(opening) and alone.endswith(closing)):
            raise _Inexpressible
        if [*self._tokenizer.start_ids, *self._tokenizer.ids_of(alone)] != posed.ids:
            self.notes.append("Ollama will not give a prompt the same special tokens as the run did.")

        joints = self._extended(joints, [*_USUAL_CHATS, *_ODD_CHATS])
        unshown = [kind for chat, kind in _USUAL_CHATS.items() if not self._predicts(joints, chat)]
        if not unshown and not self._predicts(joints, _LONG_CHAT):
            unshown = ["a long conversation"]
        if unshown:
            self.notes.append(
                f"The Modelfile poses one question as the chat template does, but not {' or '.join(unshown)}."
            )
        with_tools, calls = self._tools()
        parts = {
            "JOINTS": _go_joints(joints, with_tools, at_end=False),
            "ENDINGS": _go_joints(joints, with_tools, at_end=True),
            "QUESTION": "{{ $m.Content }}".join(
                map(_go_text, alone.removeprefix(opening).removesuffix(closing).split(_TEXT))
            ),
            "CALLS": calls,
        }
        template = re.sub("@([A-Z]+)", lambda name: parts[name[1]], _GO_TURNS)
        directives = [f"TEMPLATE {_quoted(_GO_JSON + template if with_tools else template)}"]
        # The first joint already holds the system turn, whatever its characters. SYSTEM also shows it to
        # people, and to an Ollama that prefers the chat template in the GGUF file.
        if self._system and is_quotable(self._system):
            through_system = [joints.get(pair, "") for pair in (("start", "system"), ("system", "user"))]
            if self._system.join(through_system) == opening:
                directives.append(f"SYSTEM {_quoted(self._system)}")
        return directives

    def _tools(self) -> tuple[Joints, str]:
        """Returns the joints of a conversation with tools, and the Go template of a turn's calls."""
        try:
            if _TOOL not in self._render(_messages("user"), tools=1):
                return {}, ""
            joints: Joints = {}
            for chat in _TOOL_CHATS:
                joints = self._joints(chat, tools=2) | joints
            if not all(self._predicts(joints, chat, tools=2) for chat in (*_TOOL_CHATS, _LONG_TOOL_CHAT)):
                raise _Inexpressible
            calls = self._go_calls(joints)
        except (_Inexpressible, UnusableRow):
            self.notes.append(
                "The Modelfile takes no tools, as Ollama cannot write them as this chat template does. "
                "Use llama-server for tools."
            )
            return {}, ""
        self.notes.append(
            "Ollama sorts a tool's parameters and a call's arguments by name, and drops parts of nested "
            "schemas. Only flat parameters in alphabetical order give the chat template's own prompt."
        )
        return self._extended(joints, _ODD_TOOL_CHATS, tools=2), calls

    def _go_calls(self, joints: Joints) -> str:
        def pieces(content: str, calls: int) -> list[str]:
            messages = _messages("user call tool")
            messages[1] |= {"content": content, "tool_calls": [_MARKER_CALL] * calls}
            turn = self._render(messages, tools=2).partition(_TEXT + joints["user", "call"] + content)[2]
            return re.split(f"{_NAME}|{_ARGUMENTS}", turn)

        worded, bare = pieces(_TEXT, 1), pieces("", 2)
        if len(worded) != 3 or len(bare) != 5 or not worded[0].endswith(bare[0]):
            raise _Inexpressible
        opening, middle, separator = bare[:3]
        # Ollama looks for calls in a response by the plain text that follows `if .ToolCalls`.
        if "{{" in opening + "{" or not is_quotable(opening):
            raise _Inexpressible
        return (
            "\n  {{- if and $m.Content $m.ToolCalls }}"
            + _go_text(worded[0].removesuffix(opening))
            + "{{ end }}\n  {{- if .ToolCalls }}"
            + opening
            + "{{ range $j, $call := .ToolCalls }}{{ if $j }}"
            + _go_text(separator)
            + "{{ end }}\n    {{- $call.Function.Name }}"
            + _go_text(middle)
            + '{{ template "value" $call.Function.Arguments }}{{ end }}{{ end }}'
        )

    def _render(self, messages: list[dict[str, Any]], tools: int = 0) -> str:
        """Returns the prompt, with a marker for the JSON of each tool and of each call's arguments."""
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        if self._is_text:
            text = "\n".join(each["content"] for each in messages)
        else:
            given = [_MARKER_TOOL] * tools
            row = Rendering(self._tokenizer, None, self._template.today, messages, given, self._kwargs)
            text = self._tokenizer.unescaped(row.render(row.messages, add_generation_prompt=True))
        if self._tokenizer.start_ids:  # Ollama adds the start token itself.
            text = text.removeprefix(self._tokenizer.hf.bos_token)
        text = text.replace(json.dumps(_MARKER_TOOL), _TOOL)
        return text.replace(json.dumps({"a": _ARGUMENTS}), _ARGUMENTS)

    def _between(self, chat: str, tools: int) -> list[str]:
        """Returns the texts around the turns of `chat`. A call counts as part of its turn."""
        turn = f"{_TEXT}(?:(?:(?!{_TEXT}).)*?{_ARGUMENTS})?"
        texts = re.split(turn, self._render(_messages(chat), tools), flags=re.DOTALL)
        is_whole = all(_NAME not in each and each.count(_TOOL) in (0, tools) for each in texts)
        if len(texts) != len(chat.split()) + 1 or not is_whole:
            raise _Inexpressible
        return texts

    def _joints(self, chat: str, tools: int = 0) -> Joints:
        return dict(zip(_pairs(chat), self._between(chat, tools), strict=True))

    def _extended(self, joints: Joints, chats: Sequence[str], tools: int = 0) -> Joints:
        """Adds the pairs of turns that `joints` lacks, from those of `chats` that the template takes."""
        for chat in chats:
            with suppress(_Inexpressible, UnusableRow):
                joints = self._joints(chat, tools) | joints
        return joints

    def _predicts(self, joints: Joints, chat: str, tools: int = 0) -> bool:
        with suppress(_Inexpressible, UnusableRow):
            return [joints.get(pair) for pair in _pairs(chat)] == self._between(chat, tools)
        return False


def is_quotable(text: str) -> bool:
    """A Modelfile has no escapes, drops unprintable text, and ends a value where a line ends in 3 quotes."""
    return re.sub("[\t\r\n]", "", text).isprintable() and not re.search(r'"""\s*[\r\n]', text)


def _quoted(text: str) -> str:
    return f'"""{text}"""'


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _pairs(chat: str) -> list[tuple[str, str]]:
    return list(pairwise(["start", *chat.split(), "end"]))


def _messages(chat: str) -> list[dict[str, Any]]:
    call = {"role": "assistant", "tool_calls": [_MARKER_CALL]}
    return [(call if turn == "call" else {"role": turn}) | {"content": _TEXT} for turn in chat.split()]


def _go_text(text: str) -> str:
    """As a Go string, no text can open an action, or end the Modelfile's value."""
    escaped = json.dumps(text, ensure_ascii=False)
    literal = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in escaped)
    return "{{ " + literal + " }}" if text else ""


def _go_joint(text: str) -> str:
    if _TOOL not in text:
        return _go_text(text)
    before, separator, after = map(_go_text, text.split(_TOOL))
    each = "{{ range $j, $tool := $.Tools }}{{ if $j }}" + separator + "{{ end }}"
    return before + each + '{{ template "tool" $tool.Function }}{{ end }}' + after


def _go_joints(joints: Joints, with_tools: Joints, at_end: bool) -> str:
    """A last assistant turn is continued. Turns that the chat template refuses are parted by a line break."""
    branches = []
    for pair, text in (with_tools | joints).items():
        if (pair[1] == "end") != at_end:
            continue
        go = _go_joint(text)
        if with_tools.get(pair, text) != text:
            go = "{{ if $.Tools }}" + _go_joint(with_tools[pair]) + "{{ else }}" + go + "{{ end }}"
        branches.append(f'if eq $pair "{" ".join(pair)}" }}}}{go}\n  {{{{- else ')
    return "  {{- " + "".join(branches) + ("}}" if at_end else '}}{{ "\\n" }}') + "{{ end }}"
