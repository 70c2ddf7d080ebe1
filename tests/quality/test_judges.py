import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import posttrain
from posttrain import UserError
from posttrain.cli import main
from posttrain.quality import endpoint
from posttrain.quality.questions import QUESTIONS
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
            status, reply = mock.answer(request["messages"][0]["content"])
            body = {"choices": [{"message": {"content": reply}}]} if status == 200 else {"error": reply}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("POSTTRAIN_JUDGE_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(endpoint, "RETRIES", endpoint.RETRIES.new(total=2, backoff_factor=0.01))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.handle_error = [], lambda *arguments: None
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
    statuses = iter([429, 503, 200])
    server.answer = lambda text: (next(statuses), "5")
    assert posttrain.score(**job, limit=1).means["difficulty"] == 5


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
        with pytest.raises(UserError, match="timed out, after 2 retries"):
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
