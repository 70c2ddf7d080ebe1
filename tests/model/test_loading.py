import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants

from posttrain import UserError
from posttrain.model import ModelSource


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """On loopback. It gives every request its `refusal`: a status, and the Hub's name for the error."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = mock.refusal
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        address = f"http://127.0.0.1:{mock.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)  # or it keeps its first address
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((401, "GatedRepo"), "is a gated model"),
        ((403, "GatedRepo"), "is a gated model"),
        ((401, "RepoNotFound"), "or it is private"),
        ((403, "Forbidden"), "refused access"),
    ],
)
def test_a_model_that_needs_a_login_says_so(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(UserError, match=rf"(?s){cause}.*`hf auth login`") as error:
        ModelSource("someone/theirs")
    assert "spelling" not in str(error.value)


@pytest.mark.parametrize("allocate", [bytearray, torch.empty], ids=["python", "torch"])
def test_a_lack_of_memory_is_not_blamed_on_the_name(tiny_model, monkeypatch, allocate):
    source = ModelSource(tiny_model())
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: allocate(2**58)
    )
    with pytest.raises(UserError, match="the memory ran out") as error:
        source.load()
    assert "spelling" not in str(error.value)
