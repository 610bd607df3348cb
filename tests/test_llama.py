"""The manual's job for a hosted model, against a real `llama-server`."""

import json
import re
import runpy
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest
import transformers
from conftest import ROOT

from morl_lib import Endpoint, compare, rewards

pytestmark = pytest.mark.full
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS = {
    "billing": ["I was charged twice", "My refund is late", "The invoice is wrong", "I overpaid"],
    "tech": ["The app crashes", "I cannot log in", "The page is blank", "Uploads fail"],
}


def write_gguf(path):
    """SmolLM2 in llama.cpp's format, in half precision."""
    gguf = pytest.importorskip("gguf")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = model.config
    vocabulary = sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().get)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    controls = tokenizer.added_tokens_decoder
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": vocabulary,
        "token_types": [3 if token in controls else 1 for token in range(len(vocabulary))],
        "token_merges": list(map(" ".join, merges)),
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }.items():
        getattr(writer, f"add_{name}")(value)
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if re.search("[qk]_proj", name):  # its rotary embedding pairs neighbouring features
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        weight = weight.astype("float16") if weight.ndim == 2 else weight
        writer.add_tensor(renamed.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama.cpp's llama-server on PATH")
    folder = tmp_path_factory.mktemp("llama")
    write_gguf(folder / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", folder / "model.gguf", "--port", str(port)]
    command += ["--host", "127.0.0.1", "--ctx-size", "4096", "--parallel", "4", "--threads", "1"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("no_proxy", "127.0.0.1")
                yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.filterwarnings("ignore::UserWarning")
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
