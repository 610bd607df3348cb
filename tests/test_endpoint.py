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


def test_the_recipe_retries_keeps_order_and_bounds_its_requests(endpoint):
    busy, counts, refused = [], [], []
    odd = {"null": [{"message": {"content": None}}], "none": []}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text, status = request["messages"][0]["content"], 200
            busy.append(text)
            counts.append(len(busy))
            time.sleep(0.05)
            busy.remove(text)
            if text == "again" and not refused:
                refused.append(status := 429)
            self.send_response(status if KEY in self.headers["Authorization"] else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            choices = odd.get(text, [{"message": {"content": text.upper()}}])
            self.wfile.write(json.dumps({"choices": choices}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            model = endpoint("any", f"http://127.0.0.1:{server.server_port}/v1", workers=3)
            outputs = model(["again", "null", "none", *"aabcdef"])
        finally:
            server.shutdown()
    assert outputs == ["AGAIN", "", "", *"AABCDEF"]
    assert refused == [429]
    assert max(counts) <= 3
