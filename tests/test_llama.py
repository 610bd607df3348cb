"""The manual's job for a hosted model, against a real `llama-server`."""

import json
import re
import runpy
import shutil

import pytest
from conftest import ROOT
from llama import serving

from morl_lib import Endpoint, compare, rewards

pytestmark = pytest.mark.full
TICKETS = {
    "billing": ["I was charged twice", "My refund is late", "The invoice is wrong", "I overpaid"],
    "tech": ["The app crashes", "I cannot log in", "The page is blank", "Uploads fail"],
}


@pytest.fixture(scope="module")
def address():
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on PATH")
    with serving(threads=1) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield address


def test_the_manuals_job(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"input": f"{text}.", "plan": plan, "reference": {"team": team}}
        for team, texts in TICKETS.items()
        for text in texts
        for plan in ("basic", "pro")
    ]
    (tmp_path / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = (ROOT / "docs/chat-models.md").read_text(encoding="utf-8")
    [job] = re.findall(r"```python\n(.*?)```", page, re.S)
    assert job.count("\n") <= 15
    job = job.replace("http://localhost:8080/v1", address).replace("max_cost=2.0", "max_cost=0.004")
    exec(job, names := {})

    result = names["result"]
    assert set(result.usage.index) == {"model", "judge"}
    assert 0.002 < result.usage["cost"].sum() < 0.0045
    assert result.front["valid"].max() == 1
    assert json.loads((tmp_path / "prompt.json").read_text())[-1]["content"].endswith("{input}")
    result.choose().export("prompt.py")
    scored = result.checks[0].iloc[0]
    generate = runpy.run_path("prompt.py")["generate"]
    assert generate(scored["input"], plan=rows[scored["row"]]["plan"]) == scored["output"]


def test_plain_completions_and_a_text_that_is_too_long(address):
    model = Endpoint("any", address, chat=False, temperature=0)
    task = {"model": model, "rewards": {"c": rewards.chrf("input")}, "stop": "sentence"}
    with pytest.warns(UserWarning, match="too long"):
        evidence = compare([""], ["The capital of France is", "word " * 5000], **task)
    assert evidence.outputs["output"].tolist() == ["Paris.", ""]
