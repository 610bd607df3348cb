"""The manual's recipe for an OpenAI-compatible endpoint, against servers on loopback."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import ROOT
from toys import INPUTS

from morl_lib import Search, optimize, rewards

KEY = "sk-only-for-this-test"


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    page, names = (ROOT / "docs" / "your-task.md").read_text(encoding="utf-8"), {}
    [recipe] = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "OpenAI(" in code
    ]
    exec(recipe, names)
    return names["endpoint"]


@pytest.fixture
def served(tiny, tmp_path):
    """The address of `transformers serve`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    command = [Path(sys.executable).with_name("transformers"), "serve", tiny("chat")]
    command += ["--host", address[0], "--port", str(address[1]), "--device", "cpu"]
    log, deadline = tmp_path / "server.log", time.monotonic() + 180
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not is_listening(address):
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield "http://{}:{}/v1".format(*address)
        finally:
            server.kill()


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def test_a_search_runs_on_a_real_server_and_saves_no_key(endpoint, served, tiny, tmp_path):
    model = endpoint(tiny("chat"), served, max_tokens=4)
    learner = Search(tokenizer=tiny("causal"), candidates=16, finalists=2)
    options = {"rewards": {"short": rewards.length(3)}, "learner": learner, "max_samples": 72}
    result = optimize(INPUTS, model=model, **options, out=tmp_path / "run")
    assert result.outputs["output"].nunique() > 1
    assert result.stop_reason == "max_samples"
    assert not any(KEY.encode() in file.read_bytes() for file in (tmp_path / "run").rglob("*.*"))


@pytest.fixture
def serve():
    """Starts a server that answers each request with `answer(request)`: a status and a body."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, body = answer(request | {"text": request["messages"][0]["content"]})
                self.send_response(status if KEY in self.headers["Authorization"] else 401)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/v1"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def says(content, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def test_the_recipe_retries_keeps_order_and_bounds_its_requests(endpoint, serve):
    def answer(request):
        busy.append(text := request["text"])
        counts.append(len(busy))
        time.sleep(0.05)
        busy.remove(text)
        if text == "again" and not refused:
            refused.append(text)
            return 429, {}
        return {"null": says(None), "none": (200, {"choices": []})}.get(text, says(text.upper()))

    busy, counts, refused = [], [], []
    outputs = endpoint("any", serve(answer), workers=3)(["again", "null", "none", *"aabcdef"])
    assert outputs == ["AGAIN", "", "", *"AABCDEF"]
    assert refused == ["again"]
    assert max(counts) <= 3


def test_a_filtered_text_is_blank_and_the_other_name_for_the_limit_is_tried(endpoint, serve):
    def answer(request):
        if "max_tokens" in request:
            return 400, {"error": {"message": "Unsupported parameter: 'max_tokens'"}}
        if request["text"] == "rude":
            return 400, {"error": {"message": "It was filtered", "code": "content_filter"}}
        return says(str(request["max_completion_tokens"]))

    with pytest.warns(UserWarning, match="'rude' counts as blank: content_filter"):
        assert endpoint("any", serve(answer))(["rude", "a", "b"]) == ["", "60", "60"]


@pytest.fixture
def learn(tiny, tmp_path):
    learner = Search(tokenizer=tiny("causal"), candidates=16, finalists=2)
    options = {"rewards": {"short": rewards.length(3)}, "learner": learner, "out": tmp_path}
    return lambda model, budget: optimize(INPUTS, model=model, max_samples=budget, **options)


@pytest.mark.filterwarnings("ignore:The output for")
def test_replies_that_are_all_null_stop_the_run_early(endpoint, serve, learn):
    asked = []
    model = endpoint("any", serve(lambda request: asked.append(1) or says(None, "length")))
    with pytest.raises(RuntimeError, match=r"only blank replies.*'length'.*max_tokens=60"):
        learn(model, 12_000)
    assert len(asked) < 200


def test_another_model_behind_the_same_function_is_refused(endpoint, serve, learn):
    address = serve(lambda request: says(request["model"]))
    first = learn(endpoint("A", address), 72)
    assert learn(endpoint("A", address, workers=2), 72).seconds == first.seconds
    with pytest.raises(FileExistsError, match=r"model\.stands_for: saved 'A at .*, now 'B at"):
        learn(endpoint("B", address), 72)
