import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import posttrain
from posttrain import UserError
from posttrain.cli import main
from posttrain.selection import judge
from posttrain.selection.judge import QUESTIONS
from tests import tiny

KEY = "sk-not-a-real-key"


@pytest.mark.parametrize(
    ("reply", "rating"),
    [
        *[
            (each, 7)
            for each in ("7", "Difficulty: 7", "**Difficulty:** 7/10.", "7 out of 10", '{"difficulty": 7}')
        ],
        *[(each, 7) for each in ("1. It is simple.\n2. Overall score: 7", '{"score": 7}', "Score (1-10): 7")],
        *[
            (each, None)
            for each in ("1. It is simple.", "Difficulty: 7.5", "Difficulty: 3-4", "Difficulty: 11")
        ],
        ("<think>Difficulty: 2?</think> It has 3 parts. Difficulty: 10", 10),
        *[
            (each, None)
            for each in ("", "hard", "0", "11", "100", "7.5", "3-4", "3 or 4", "4/5", "It has 3 parts")
        ],
    ],
)
def test_ratings(reply, rating):
    assert QUESTIONS["difficulty"].read(reply) == {"difficulty": rating}


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ('["maths", "Maths ", "proof"]', 2),
        ('```json\n[{"tag": "code", "explanation": "x"}]\n```', 1),
        *[(each, None) for each in ("maths, proof", '["maths", "pro', "[1, 2]", "[" * 5000, "")],
    ],
)
def test_tags(reply, count):
    assert QUESTIONS["instag"].read(reply)["instag"] == count


@pytest.fixture
def server(monkeypatch):
    """On loopback. Its `answer` maps a request's text to a status and a reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append((self.path, self.headers["Authorization"], request["model"]))
            mock.headers.append(str(self.headers))
            mock.temperatures.append(request.get("temperature"))
            if mock.reasons and "temperature" in request:
                status, reply = 400, "Unsupported value: 'temperature' does not support 0 with this model."
            else:
                status, reply = mock.answer(request["messages"][0]["content"])
            body = {"choices": [{"message": {"content": reply}}]} if status == 200 else {"error": reply}
            self.send_response(status)
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Location", "/moved")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("POSTTRAIN_JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(judge, "RETRIES", 1)
    monkeypatch.setattr(judge, "PAUSE_SECONDS", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.handle_error = [], lambda *arguments: None
        mock.headers, mock.temperatures, mock.reasons = [], [], False
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def job(tiny_model, jsonl, server, tmp_path):
    rows = [{"instruction": each, "output": "a"} for each in ("alpha", "beta", "gamma", "alpha")]
    judge = {
        "judge": "big",
        "judge_url": f"http://127.0.0.1:{server.server_port}/v1",
        "metrics": "difficulty",
    }
    return {"model": tiny_model(), "data": jsonl(rows), "out": tmp_path / "scores", **judge}


def test_replies_become_scores_and_an_unreadable_one_is_missing(job, server, caplog):
    def answer(text):
        if "gamma" in text:
            return 400, "maximum context length exceeded"
        return 200, "I cannot say" if "beta" in text else '["a", "b"]' if "JSON" in text else "Difficulty: 4"

    server.answer = answer
    assert posttrain.score(**job | {"metrics": "instag,difficulty"}).missing == {"instag": 2, "difficulty": 2}
    lines = tiny.lines_of(job["out"] / "scores.jsonl")
    assert [(line["difficulty"], line["instag"]) for line in lines] == [
        (4, 2),
        (None, None),
        (None, None),
        (4, 2),
    ]
    assert "refused the row as too long" in caplog.text and "could not be read" in caplog.text
    assert server.requests == [("/v1/chat/completions", f"Bearer {KEY}", "big")] * 6
    assert not any(KEY.encode() in path.read_bytes() for path in job["out"].rglob("*") if path.is_file())


def test_a_busy_server_is_asked_again(job, server):
    statuses = iter([*[429] * 6, *[529] * 6, 503, 200])
    server.answer = lambda text: (next(statuses), "5")
    assert posttrain.score(**job, limit=1).means["difficulty"] == 5


def test_the_wait_for_a_busy_server_ends_and_none_is_spent_on_an_empty_account(job, server, monkeypatch):
    server.answer = lambda text: (429, {"code": "insufficient_quota"})
    with pytest.raises(UserError, match=r"answered 429.*insufficient_quota"):
        posttrain.score(**job, limit=1)
    assert len(server.requests) <= 2
    monkeypatch.setattr(judge, "BUSY_SECONDS", 0.05)
    server.answer = lambda text: (529, "overloaded")
    with pytest.raises(UserError, match="answered 529"):
        posttrain.score(**job, limit=1)


@pytest.mark.parametrize(("reasons", "sent"), [(False, [0, 0]), (True, [0, None, None])])
def test_the_temperature_is_zero_unless_the_model_refuses_it(job, server, reasons, sent, caplog):
    server.answer, server.reasons = lambda text: (200, "5"), reasons
    result = posttrain.score(**job | {"metrics": "instag,difficulty"}, limit=1)
    assert (result.means["difficulty"], server.temperatures) == (5, sent)
    assert ("refuses temperature 0" in caplog.text) == reasons


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_the_api_version_is_kept(job, server, ending):
    server.answer = lambda text: (200, "5")
    posttrain.score(**job | {"judge_url": f"{job['judge_url']}{ending}?api-version=2024-10-21"}, limit=1)
    assert server.requests == [("/v1/chat/completions?api-version=2024-10-21", f"Bearer {KEY}", "big")]
    assert f"api-key: {KEY}" in server.headers[0]


@pytest.mark.parametrize("key", [KEY, ""])
def test_what_is_set_for_openai_is_not_sent_elsewhere(job, server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: private\nX-Gateway: private")
    monkeypatch.setenv("POSTTRAIN_JUDGE_KEY", key)
    server.answer = lambda text: (200, "5")
    posttrain.score(**job, limit=1)
    assert server.requests[0][1] == (f"Bearer {KEY}" if key else None)
    assert "private" not in server.headers[0]


def test_a_redirect_is_not_followed(job, server):
    server.answer = lambda text: (307, "")
    with pytest.raises(UserError, match="answered 307"):
        posttrain.score(**job, limit=1)
    assert len(server.requests) == 1


@pytest.mark.parametrize("ending", ["?key={}", "?api-version=1&code={}", "?{}", "#{}", ":{}/v1"])
def test_a_key_in_the_address_is_refused_unseen(job, server, ending):
    with pytest.raises(UserError, match="--judge-url") as refusal:
        posttrain.score(**job | {"judge_url": job["judge_url"].removesuffix("/v1") + ending.format(KEY)})
    assert KEY not in str(refusal.value)
    assert not server.requests and not job["out"].exists()


def test_after_a_failure_only_the_missing_replies_are_asked_for(job, server):
    server.answer = lambda text: (500 if "gamma" in text else 200, "5")
    with pytest.raises(UserError, match="answered 500"):
        posttrain.score(**job)
    server.answer, server.requests = (lambda text: (200, "6")), []
    assert posttrain.score(**job).means["difficulty"] == 5.25
    assert len(server.requests) == 1


def test_a_silent_server_times_out(job, server):
    release = threading.Event()
    server.answer = lambda text: (release.wait(), "")
    try:
        with pytest.raises(UserError, match="timed out, after 1 retries"):
            posttrain.score(**job, limit=1, judge_timeout=0.05)
    finally:
        release.set()


def test_the_key_is_never_shown(job, server, capfd):
    server.answer = lambda text: (401, f"{KEY} is wrong")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in job.items()]
    assert (
        main(["score", *flags]) == main(["score", *flags, f"--judge-url=http://me:{KEY}@127.0.0.1/v1"]) == 2
    )
    shown = "".join(capfd.readouterr())
    assert "Check POSTTRAIN_JUDGE_KEY" in shown
    assert KEY not in shown
