"""llama.cpp's own server, on a loopback port, for as long as a block lasts."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from posttrain.core.errors import UserError

PROGRAM = "llama-server"
_HOST = "127.0.0.1"
_SECONDS = 300


@contextmanager
def serving(model: Path, threads: int = 1, context: int = 2048) -> Iterator[Callable[..., Any]]:
    """Yield `ask(route, **body)`."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    options = {"model": model, "host": _HOST, "port": port, "threads": threads, "ctx-size": context}
    command = [PROGRAM, "--parallel", "1", "--no-warmup", "--fit", "off"]
    command += [part for name, value in options.items() for part in (f"--{name}", str(value))]
    with (
        tempfile.TemporaryFile() as log,
        requests.Session() as session,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        session.trust_env = False  # no proxy

        def ask(route: str, **body: Any) -> Any:
            reply = session.post(f"http://{_HOST}:{port}/{route}", json=body, timeout=_SECONDS)
            if not reply.ok:
                raise requests.HTTPError(f"{PROGRAM} answered /{route} with {reply.text}")
            return reply.json()

        try:
            deadline = time.monotonic() + _SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(requests.RequestException):
                    ask("tokenize", content="")
                    break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise UserError(
                    f"{PROGRAM} did not load {model}:\n{log.read().decode(errors='replace')[-2000:]}"
                )
            yield ask
        finally:
            server.kill()
