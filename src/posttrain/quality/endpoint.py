"""A judge behind an OpenAI-compatible endpoint. Its key is in no message and no file."""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter, Retry

from posttrain.core import durable
from posttrain.core.errors import UserError
from posttrain.quality.questions import Question

KEY_VARIABLE = "POSTTRAIN_JUDGE_KEY"
RETRIES = Retry(
    total=5,
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
_AT_ONCE = 4
_MAX_REPLY_BYTES = 1 << 20
_TOO_LONG = ("context", "too long", "too large", "content_filter")


class Endpoint:
    def __init__(self, url: str, model: str, timeout: float, cache: Path) -> None:
        self._url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._model, self._timeout, self._cache = model, timeout, cache
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a line break or a character that no key has.")

    def __call__(self, question: Question, instructions: Sequence[str]) -> list[str]:
        distinct = list(dict.fromkeys(instructions))
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            replies = dict(zip(distinct, pool.map(partial(self._ask, question), distinct), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return [replies[each] for each in instructions]

    def _ask(self, question: Question, instruction: str) -> str:
        request = {"model": self._model, "messages": question.about(instruction), "temperature": 0}
        saved = self._cache / hashlib.sha256(json.dumps(request).encode()).hexdigest()
        if not saved.is_file():
            if not (reply := self._post(request)):
                return ""
            self._cache.mkdir(parents=True, exist_ok=True)
            durable.write_bytes(saved, reply.encode(errors="replace"))
        return saved.read_bytes().decode(errors="replace")

    def _post(self, request: dict[str, Any]) -> str:
        """The reply's text; empty if the judge refused this one request."""
        try:
            with requests.Session() as session:
                session.mount(self._url, HTTPAdapter(max_retries=RETRIES))
                response = session.post(
                    self._url,
                    json=request,
                    auth=self._sign,
                    timeout=self._timeout,
                    allow_redirects=False,
                    stream=True,
                )
                body = self._body(response)
        except requests.RequestException as error:
            cause = "timed out" if "timed out" in str(error) else "cannot be reached"
            raise self._failure(f"{cause}, after {RETRIES.total} retries") from None
        if response.status_code in (400, 413, 422) and any(sign in body.lower() for sign in _TOO_LONG):
            return ""
        if response.status_code != 200:
            advice = f" Check {KEY_VARIABLE}" if response.status_code in (401, 403) else ""
            raise self._failure(f"answered {response.status_code}: {body[:200]!r}.{advice}".rstrip("."))
        try:
            content = json.loads(body)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._failure(f"did not answer with a chat completion: {body[:200]!r}") from None
        return content if isinstance(content, str) else ""

    def _body(self, response: requests.Response) -> str:
        """Up to the limit, and without the key, which some servers repeat in their errors."""
        body = b""
        for block in response.iter_content(1 << 16):
            if len(body := body + block) > _MAX_REPLY_BYTES:
                break
        text = body.decode(errors="replace")
        is_error = response.status_code != 200 or '"choices"' not in text
        return text.replace(self._key, "[key]") if self._key and is_error else text

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _failure(self, what: str) -> UserError:
        return UserError(
            f"--judge-url {self._url} {what}. The replies so far are kept, so the same command resumes."
        )
