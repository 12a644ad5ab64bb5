"""What storyray asks of the Hub, seen by a mock of it on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.transformer import save_model

PROGRAM = """
from storyray import StoryrayError
from storyray.models.huggingface.loading import CAUSAL, CLASSIFIER, ENCODER, load_model

for kind in (CAUSAL, CLASSIFIER, ENCODER):
    try:
        load_model("someone/pickled", kind)
    except StoryrayError as error:
        print(error)
print(type(load_model("someone/neo", CAUSAL)).__name__)
"""


@pytest.fixture
def mock_hub(tmp_path):
    """The environment that points a process at it, and the requests that it has had."""
    save_model(tmp_path / "neo", "gpt_neo", attention_types=[[["global", "local"], 1]])
    _, model = save_model(tmp_path / "pickled", "gpt2")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    (tmp_path / "pickled" / "model.safetensors").unlink()
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            parts = self.path.split("/")  # /someone/MODEL/resolve/REVISION/FILE
            file = tmp_path / parts[2] / parts[5] if parts[3:4] == ["resolve"] else tmp_path
            body = file.read_bytes() if file.is_file() else b""
            if parts[1:3] == ["api", "models"] and len(parts) == 5:
                body = json.dumps({"id": parts[4], "sha": "0" * 40, "private": False}).encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "" if body else "EntryNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD = do_POST = do_CONNECT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # As the proxy too, it takes any request that is meant for another host.
        own = dict.fromkeys(("HF_ENDPOINT", "http_proxy", "https_proxy"), address)
        own |= {"no_proxy": "127.0.0.1", "HF_HOME": str(tmp_path / "cache")}
        yield own | {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}, requests
        server.shutdown()


@pytest.mark.parametrize(
    "before", ["", pytest.param("from transformers import GPT2Model", marks=pytest.mark.slow)]
)
def test_the_hub_is_asked_for_files_and_never_for_a_conversion_or_kernels(mock_hub, before):
    environment, requests = mock_hub

    printed = subprocess.check_output(
        [sys.executable, "-c", before + PROGRAM], env=environment, text=True
    )

    assert {request.split()[0] for request in requests} == {"GET", "HEAD"}
    # A conversion begins with a look at the repository's commits and pull requests.
    for unwanted in ("/commits", "/discussions", "kernels", "pytorch_model.bin"):
        assert [request for request in requests if unwanted in request] == []
    assert printed.count("has no safetensors weights") == 3
    assert printed.endswith("GPTNeoForCausalLM\n")
