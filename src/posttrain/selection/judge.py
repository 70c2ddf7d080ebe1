"""The questions that a judge is asked about an instruction, and a client for a judge on a server."""

import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from posttrain.core import durable
from posttrain.core.errors import UserError

logger = logging.getLogger(__name__)

KEY_VARIABLE = "POSTTRAIN_JUDGE_KEY"
RETRIES = 5
"""The client's own retries, with backoff. They soon end, which suits a server that is down."""
BUSY_SECONDS, PAUSE_SECONDS = 600.0, 5.0
"""A server that is only busy gets further rounds of retries for this long, with a pause between them."""
_BUSY = (429, 529)
_INVALID = (400, 413, 422)
_AT_ONCE = 4
_TOO_LONG = ("context", "too long", "too large", "content_filter")

_NUMBER = r"[\s*\"]*(10|[1-9])(?:\s*(?:/|out of)\s*10)?"
_ALONE = re.compile(_NUMBER + r"[\s*\".]*")
_LABEL = r"(?:difficulty|rating|score)(?:\s*\([^)]{0,20}\))?[*\"\s]{0,9}(?::|is\b)"
_LABELLED = re.compile(_LABEL + _NUMBER + r"(?![\d/]|[.,]\d|\s*(?:-|–|to|or)\s*\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    wording: str
    opening: str
    """The start of a local judge's reply is fixed to this, since a small one keeps to no format itself."""
    stop: tuple[str, ...]
    max_new_tokens: int
    parse: Callable[[str], dict[str, Any]]
    """Turns a reply into the row's fields. A reply that cannot be read gives None as the score."""

    def about(self, instruction: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"<request>\n{instruction}\n</request>\n\n{self.wording}"}]

    def read(self, reply: str) -> dict[str, Any]:
        return self.parse(reply.rpartition("</think>")[2].strip())


def _difficulty(reply: str) -> dict[str, Any]:
    ratings = [alone[1]] if (alone := _ALONE.fullmatch(reply)) else _LABELLED.findall(reply)
    return {"difficulty": int(ratings[-1]) if ratings else None}


def _tags(reply: str) -> dict[str, Any]:
    try:
        listed, _ = json.JSONDecoder().raw_decode(reply, reply.index("["))
    except (ValueError, RecursionError):
        return {"instag": None}
    names: list[Any] = [each.get("tag") if isinstance(each, dict) else each for each in listed]
    if not all(isinstance(name, str) and name.strip() for name in names):
        return {"instag": None}
    tags = sorted({" ".join(name.lower().split()) for name in names})
    return {"instag": len(tags), "tags": tags}


QUESTIONS = {
    "difficulty": Question(
        "Do not answer the request above. Rate how much knowledge and reasoning a good answer would take, "
        "as a whole number from 1 (anyone could answer at once) to 10 (an expert would struggle). "
        "Reply with only the word Difficulty, a colon and your number.",
        opening="Difficulty: ",
        stop=("\n",),
        max_new_tokens=5,
        parse=_difficulty,
    ),
    "instag": Question(
        "Do not answer the request above. Give one tag, of one to three words, for each distinct thing "
        "that it asks for. Reply with only a JSON list of strings.",
        opening='["',
        stop=(),
        max_new_tokens=96,
        parse=_tags,
    ),
}


class Endpoint:
    """A judge behind an OpenAI-compatible endpoint. Its key appears in no message and no file."""

    def __init__(self, url: str, model: str, timeout: float, cache: Path) -> None:
        self._url, self._model, self._cache = url, model, cache
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a line break or a character that no key has.")
        address = urlsplit(url)
        path = address.path.rstrip("/").removesuffix("/chat/completions")
        self._client = openai.OpenAI(
            base_url=address._replace(path=path, query="").geturl(),
            default_query=dict(parse_qsl(address.query)),
            api_key="unused",  # or it would read OPENAI_API_KEY, which is meant for another address
            timeout=timeout,
            max_retries=RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._headers = self._own_headers(is_azure=bool(address.query))
        self._takes_temperature = True
        self._abandoned = threading.Event()

    def __call__(self, question: Question, instructions: Sequence[str]) -> list[str]:
        distinct = list(dict.fromkeys(instructions))
        pool = ThreadPoolExecutor(_AT_ONCE)
        self._abandoned.clear()
        try:
            replies = dict(zip(distinct, pool.map(partial(self._ask, question), distinct), strict=True))
        finally:
            self._abandoned.set()
            pool.shutdown(cancel_futures=True)
        return [replies[each] for each in instructions]

    def _own_headers(self, is_azure: bool) -> dict[str, Any]:
        """The client adds headers from OPENAI_* variables. They may hold secrets, so they are left out."""
        own: dict[str, Any] = dict.fromkeys(("Accept", "Content-Type"), "application/json")
        own["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        if is_azure and self._key:
            own["api-key"] = self._key
        kept = {"user-agent", *map(str.lower, own)}
        return {name: openai.omit for name in self._client.default_headers if name.lower() not in kept} | own

    def _ask(self, question: Question, instruction: str) -> str:
        request = {"model": self._model, "messages": question.about(instruction), "temperature": 0}
        saved = self._cache / hashlib.sha256(json.dumps(request).encode()).hexdigest()
        if not saved.is_file():
            if not (reply := self._reply(request)):
                return ""
            self._cache.mkdir(parents=True, exist_ok=True)
            durable.write_bytes(saved, reply.encode(errors="replace"))
        return saved.read_bytes().decode(errors="replace")

    def _reply(self, request: dict[str, Any]) -> str:
        """The reply's text; empty if the judge refused this one request."""
        unfixed, fixes = request | {"temperature": openai.omit}, self._takes_temperature
        status, body = self._post(request if fixes else unfixed)
        if fixes and status in _INVALID and "temperature" in body.lower():
            status, body = self._post(unfixed)
            if status == 200 and self._takes_temperature:
                self._takes_temperature = False
                logger.warning(
                    "%s refuses temperature 0, so its ratings are sampled at its own.", self._model
                )
        if status in _INVALID and any(sign in body.lower() for sign in _TOO_LONG):
            return ""
        # Some servers repeat the key in their errors.
        shown = (body.replace(self._key, "[key]") if self._key else body)[:200]
        if status != 200:
            advice = f" Check {KEY_VARIABLE}" if status in (401, 403) else ""
            raise self._failure(f"answered {status}: {shown!r}.{advice}".rstrip("."))
        try:
            content = json.loads(body)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._failure(f"did not answer with a chat completion: {shown!r}") from None
        return content if isinstance(content, str) else ""

    def _post(self, request: dict[str, Any]) -> tuple[int, str]:
        """The status and the body, once the server is no longer busy or the wait for that is over."""
        deadline = time.monotonic() + BUSY_SECONDS
        completions = self._client.chat.completions.with_raw_response
        while True:
            try:
                response = completions.create(**request, extra_headers=self._headers)
                return response.status_code, response.text
            except openai.APIConnectionError as error:
                cause = "timed out" if isinstance(error, openai.APITimeoutError) else "cannot be reached"
                raise self._failure(f"{cause}, after {RETRIES} retries") from None
            except openai.APIStatusError as error:
                refusal = error.status_code, error.response.text
                # An account with no credit left gets a 429 too, and no wait cures that.
                is_busy = error.status_code in _BUSY and error.code != "insufficient_quota"
            if not is_busy or time.monotonic() >= deadline:
                return refusal
            logger.warning("The judge is busy. Trying again for up to %g minutes.", BUSY_SECONDS / 60)
            if self._abandoned.wait(PAUSE_SECONDS):
                return refusal

    def _failure(self, what: str) -> UserError:
        return UserError(
            f"--judge-url {self._url} {what}. The replies so far are kept, so the same command resumes."
        )
