"""What a newcomer waits for, a download and a fine-tuning, shows its progress and may fail."""

import hashlib
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from morl_lib.study import stand_in
from morl_lib.study.profile import load_profile

LOAD_TWICE = """
import time
from morl_lib import HFModel
time.sleep = lambda seconds: None  # between the hub's own retries
try:
    HFModel("maker/model").load()
except OSError as error:
    print(error)
import urllib.request, os
urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/mend")
print("loaded", type(HFModel("maker/model").load()).__name__)
"""


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as a model. Until it is mended, it hangs up before the weights."""

    def do_HEAD(self):
        file = self.server.folder / Path(self.path.partition("?")[0]).name
        is_there = "/resolve/" in self.path and file.is_file()
        self.server.is_mended |= self.path == "/mend"
        content = file.read_bytes() if is_there else b""
        self.send_response(200 if is_there or self.path == "/mend" else 404)
        self.send_header("X-Error-Code", "" if is_there else "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return b"" if file.suffix == ".safetensors" and not self.server.is_mended else content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_a_download_shows_progress_and_a_broken_one_names_its_model(tiny, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = Path(tiny("causal"))
        server.is_mended = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: v for name, v in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        environment |= {"HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1", "TQDM_POSITION": "-1"}
        command = [sys.executable, "-c", LOAD_TWICE]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert "Cannot load the model 'maker/model'" in done.stdout, done.stderr
    assert "loaded GPT2LMHeadModel" in done.stdout, done.stderr
    assert re.search(r"model\.safetensors: +100%", done.stderr)


def test_a_fine_tuning_shows_progress_and_a_broken_one_starts_again(
    tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("MORL_CACHE_DIR", str(tmp_path))
    classifier = load_profile("tiny").tasks["style"].rewards["style"]

    def fail(*_):
        raise OSError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(stand_in, "measure", fail)  # its weights are written by then
        with pytest.raises(OSError, match="The disk is full"):
            classifier.load()
    assert not list(tmp_path.rglob("*.safetensors"))
    assert classifier.accuracy()["sentences"] > 0
    assert re.search(r"fine-tuning encoder: 100%.* 8/8", capsys.readouterr().err)
