"""One engine for every model: small random ones, of as many kinds as users bring."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from conftest import skip_without
from tiny_models import IDS

from morl_lib import HFModel
from morl_lib.models import pretrained, stems
from morl_lib.models.sampler import sample

VOCABULARY = 40
DECODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = DECODER | {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
T5 = {"d_model": 32, "d_kv": 6, "d_ff": 32, "num_layers": 2, "num_heads": 2}
BART = {"d_model": 32} | {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
ARCHITECTURES = {
    "openai-gpt": DECODER,
    "gpt2": DECODER,
    "gpt_neo": DECODER | {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gpt_neox": DECODER | {"intermediate_size": 32},
    "gpt_bigcode": DECODER,
    "opt": DECODER | {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "bloom": DECODER,
    "falcon": DECODER,
    "llama": GROUPED,
    "gemma": GROUPED,
    "mistral": GROUPED | {"sliding_window": None},
    "olmo2": GROUPED,
    "phi": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 4},
    "mixtral": GROUPED | {"num_local_experts": 3},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
    "switch_transformers": T5
    | {"decoder_start_token_id": 1, "num_decoder_layers": 2, "num_experts": 2},
    "t5": T5 | {"decoder_start_token_id": 1},
    "bart": BART | {"forced_eos_token_id": None},
    "marian": BART | {"decoder_start_token_id": 1, "forced_eos_token_id": None},
}
PREFIXES = [(5,), (6, 7, 8, 9, 10, 11, 12), (13, 14, 15), (5,)]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def saved(request, tmp_path_factory):
    """A model as transformers runs it, and the folder that holds it."""
    sizes = ARCHITECTURES[request.param]
    config = hf.AutoConfig.for_model(request.param, vocab_size=VOCABULARY, **sizes, **IDS)
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    model, folder = kind.from_config(config).eval(), tmp_path_factory.mktemp(request.param)
    for weight in model.parameters():
        if weight.ndim > 1 and weight.requires_grad:
            weight.data.normal_(0, 0.25)  # large enough for the context to matter
    if request.param == "bart":
        model.generation_config.forced_bos_token_id = 9
    model.save_pretrained(folder)
    return model, str(folder)


def draw(folder, precision, prefixes, limits, top_k):
    model = HFModel(folder, precision=precision).load()
    never = torch.zeros(VOCABULARY, dtype=torch.bool, device=model.device)
    return sample(model, prefixes, limits, range(len(limits)), never, top_k, 1.0)


@torch.no_grad()
def logits_along(model, prefix, output):
    """The logits before each token of `output`, from one pass with no cache and no padding."""
    if model.config.is_encoder_decoder:
        config = model.generation_config
        start = filter(None, [config.decoder_start_token_id, config.forced_bos_token_id])
        read = torch.tensor([[*start, *output[:-1]]])
        return model(torch.tensor([prefix]), decoder_input_ids=read).logits[0, -len(output) :]
    return model(torch.tensor([[*prefix, *output[:-1]]])).logits[0, len(prefix) - 1 :]


def test_greedy_outputs_equal_those_of_generate(saved):
    (model, folder), limits = saved, [8, 3, 6, 5]
    forced = model.generation_config.forced_bos_token_id is not None
    expected = [
        model.generate(
            torch.tensor([p]), do_sample=False, max_new_tokens=n + forced, eos_token_id=None
        )
        for p, n in zip(PREFIXES, limits, strict=True)
    ]
    expected = [row[0, -n:].tolist() for row, n in zip(expected, limits, strict=True)]
    assert draw(folder, "float32", PREFIXES, limits, top_k=1) == expected


@pytest.mark.parametrize(
    ("precision", "share"), [("float32", 1), ("bfloat16", 0.85), ("int8", 0.8)]
)
def test_branches_that_split_and_end_keep_their_own_context(saved, precision, share, monkeypatch):
    skip_without(precision, saved[1])
    text = SimpleNamespace(input_ids=torch.arange(3, 33)[None])  # what int8 is calibrated on
    monkeypatch.setattr(pretrained, "load_tokenizer", lambda _: lambda *_, **__: text)
    (model, folder), prefixes, limits = saved, PREFIXES * 6, [8, 3, 6, 5, 1, 7] * 4
    outputs, allowed = draw(folder, precision, prefixes, limits, top_k=2), []
    for prefix, output in zip(prefixes, outputs, strict=True):
        best = logits_along(model, prefix, output).topk(2).indices.tolist()
        allowed += [token in two for token, two in zip(output, best, strict=True)]
    assert list(map(len, outputs)) == limits
    assert len(set(map(tuple, outputs))) > 12
    assert sum(allowed) >= share * len(allowed)


def test_a_long_opening_is_read_once_and_changes_no_output(saved, monkeypatch):
    (model, folder), rng = saved, np.random.default_rng(0)
    openings = [tuple(rng.integers(3, VOCABULARY, size).tolist()) for size in (0, 20, 31)]
    prefixes = [opening + rest for opening in openings for rest in PREFIXES]
    limits, read = [8, 3, 6, 5] * 3, []
    embedding = HFModel(folder, precision="float32").load().get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        shared = draw(folder, "float32", prefixes, limits, top_k=3)
        tokens = sum(read)
        monkeypatch.setattr(stems, "SHARING", set())
        assert draw(folder, "float32", prefixes, limits, top_k=3) == shared
    monkeypatch.undo()
    assert (tokens < (sum(read) - tokens) / 2) == (model.config.model_type in stems.SHARING)
    assert set(ARCHITECTURES) > stems.SHARING
