"""Runs llama.cpp's own server on a loopback port, for as long as a `with` block lasts."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self

from posttrain.core.errors import UserError
from posttrain.core.files import expanded

PROGRAM = "llama-server"
_HOST = "127.0.0.1"
_START_SECONDS, _REQUEST_SECONDS = 600, 3600
_LOG_BYTES_SHOWN = 1500
# Without the cache, each turn of each row would read a long list of tools again.
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": True}

# The server is a child of this program, which kills it once our end of a pipe closes. The system closes that
# end even if we are killed, so no server outlives us.
_GUARD = """
import os, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), server.kill()), daemon=True).start()
sys.exit(server.wait())
"""

Messages = Sequence[Mapping[str, Any]]


def find_program(path: str | None = None) -> str:
    if found := shutil.which(expanded(path) if path else PROGRAM):
        return str(Path(found).absolute())
    if path:
        raise UserError(f"--llama-server {path} is not a program that can be run.")
    raise UserError(f"{PROGRAM} is not on the PATH. Install llama.cpp, or give --llama-server PATH.")


class UnreadableResponse(UserError):
    """The server withholds a response that it cannot parse, such as bytes that are not valid UTF-8."""


@dataclass(frozen=True)
class ServerResponse:
    text: str
    token_ids: list[int]
    logprobs: list[float | None]
    """They ignore the temperature. The server gives none for part of a character or a stop string."""
    cut_off: bool


class LlamaServer:
    """Requests are greedy. Their `options` are further fields of llama.cpp's API, such as `temperature`."""

    def __init__(
        self,
        model: str | Path,
        program: str | None = None,
        *,
        context: int = 2048,
        threads: int = 1,
        adapter: str | None = None,
    ) -> None:
        self._model, self._program = str(model), find_program(program)
        self._flags = ["--ctx-size", str(context), "--threads", str(threads), "--parallel", "1"]
        if adapter:  # The server reads a list of files, as one row of CSV.
            self._flags += [
                "--lora",
                '"{}"'.format(adapter.replace('"', '""')) if "," in adapter else adapter,
            ]
        self._key = secrets.token_hex()  # Other users of the machine can reach the port too.
        self._running = ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        command = [self._program, "--model", self._model, "--host", _HOST, "--port", str(self._port)]
        command += [*self._flags, "--jinja", "--no-warmup"]
        # The server reads its flags from such variables too, and one could name another template or model.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        own = {"LLAMA_API_KEY": self._key, "LLAMA_ARG_FIT": "off", "LLAMA_ARG_CACHE_RAM": "0"}
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile("a+b"))
            guard = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _GUARD, *command],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=inherited | own,
                start_new_session=True,  # Otherwise Ctrl-C could end the guard before the server.
            )
            stack.enter_context(guard)
            deadline = time.monotonic() + _START_SECONDS
            while guard.poll() is None and time.monotonic() < deadline:
                with suppress(UserError):
                    self.tokenize("")
                    self._running = stack.pop_all()
                    return
                time.sleep(0.05)
            raise UserError(f"{PROGRAM} did not load {self._model}. Its log ends:\n{self._end_of_log()}")

    def stop(self) -> None:
        self._running.close()

    def tokenize(self, text: str) -> list[int]:
        """The text is read as a prompt is: special tokens count, and the model's start token is added."""
        return self.post("tokenize", content=text, add_special=True)["tokens"]

    def apply_template(
        self, messages: Messages, tools: Sequence[Any] = (), template_kwargs: Mapping[str, Any] | None = None
    ) -> str:
        return self.post("apply-template", **_conversation(messages, tools, template_kwargs))["prompt"]

    def complete(
        self, prompt_ids: Sequence[int], max_new_tokens: int, stop: Sequence[str] = (), **options: Any
    ) -> ServerResponse:
        asked = {"prompt": list(prompt_ids), "n_predict": max_new_tokens, "stop": list(stop)}
        reply = self.post("completion", **_GREEDY | asked | {"n_probs": 1, "return_tokens": True} | options)
        reported = list(reversed(reply.get("completion_probabilities", [])))
        logprobs = [
            reported.pop()["logprob"] if reported and reported[-1]["id"] == token else None
            for token in reply["tokens"]
        ]
        return ServerResponse(reply["content"], reply["tokens"], logprobs, reply["stop_type"] == "limit")

    def chat(
        self,
        messages: Messages,
        max_new_tokens: int,
        tools: Sequence[Any] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns the assistant's message in OpenAI's form, where the arguments of a call are JSON text."""
        asked = _conversation(messages, tools, template_kwargs) | {"max_tokens": max_new_tokens}
        return self.post("v1/chat/completions", **_GREEDY | asked | options)["choices"][0]["message"]

    def post(self, route: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"}
        try:
            with closing(HTTPConnection(_HOST, self._port, timeout=_REQUEST_SECONDS)) as connection:
                connection.request("POST", f"/{route}", json.dumps(body), headers)
                reply = connection.getresponse()
                text = reply.read().decode(errors="replace")
            if reply.status != 200:
                kind = UnreadableResponse if "Failed to parse input" in text else UserError
                raise kind(f"{PROGRAM} refused /{route}: {text[:500]}")
            return json.loads(text)
        except (OSError, HTTPException, ValueError) as error:
            raise UserError(
                f"{PROGRAM} did not answer /{route} ({error}). Its log ends:\n{self._end_of_log()}"
            ) from None

    def _end_of_log(self) -> str:
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES_SHOWN))
        return self._log.read().decode(errors="replace").strip()


def _conversation(
    messages: Messages, tools: Sequence[Any], template_kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    optional = {"tools": list(tools), "chat_template_kwargs": template_kwargs}
    return {"messages": list(messages), **{name: value for name, value in optional.items() if value}}
