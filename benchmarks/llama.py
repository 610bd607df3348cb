"""Serves SmolLM2-135M with llama.cpp's `llama-server`, which must be on the PATH."""

import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS = 8  # requests that it works on at once
SLOT_TOKENS = 1024


def write_gguf(path):
    """SmolLM2 in llama.cpp's format. conda-forge's build has no AVX, and is fastest in float32."""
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
        writer.add_tensor(renamed.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(threads):
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder, "model.gguf")
        log = Path(folder, "log")
        write_gguf(weights)
        options = {"model": weights, "host": "127.0.0.1", "port": port, "threads": threads}
        options |= {"parallel": SLOTS, "ctx-size": SLOTS * SLOT_TOKENS, "flash-attn": "off"}
        arguments = [str(part) for name, value in options.items() for part in (f"--{name}", value)]
        with (
            log.open("w") as file,
            subprocess.Popen(["llama-server", *arguments], stdout=file, stderr=file) as server,
        ):
            try:
                while server.poll() is None:
                    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                        break
                    time.sleep(0.1)
                else:
                    raise RuntimeError(f"llama-server did not start:\n{log.read_text()}")
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                server.kill()
