from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from morl_lib import HFModel
from morl_lib.engine.kernels import PackedLinear
from morl_lib.engine.pretrained import load_tokenizer
from morl_lib.engine.sampler import PartialOutputs, sample
from morl_lib.engine.stops import STOPS
from morl_lib.engine.text import tidy_output
from morl_lib.runs.models import Request
from morl_lib.runs.task import Task

MODELS = ["distilbert/distilgpt2", "google/flan-t5-small"]
TEXTS = ["you", "I will not go to the house with you today", "where is the dog", "you"]


def generate(model, texts, seeds, stop=None):
    requests = [Request(text, text, seed) for text, seed in zip(texts, seeds, strict=True)]
    return [reply.output for reply in model.answer(requests, stop)]


def stock(options):
    return options.auto_class().from_pretrained(options.name, dtype=torch.float32)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_outputs_equal_those_of_generate(name):
    ours, tokenizer = HFModel(name, top_k=1, precision="float32"), load_tokenizer(name)
    model, expected = stock(ours), []
    for text in TEXTS:
        n = len(tokenizer(text, add_special_tokens=False).input_ids)
        ids = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
        tokens = model.generate(ids, do_sample=False, max_new_tokens=max(int(1.5 * n), n + 10))[0]
        new = tokens if model.config.is_encoder_decoder else tokens[ids.shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    assert any(expected)
    assert generate(ours, TEXTS, range(4)) == expected


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_samples_follow_generate_and_a_wrong_top_k_does_not(tiny, kind):
    options, prefix, draws = HFModel(tiny(kind), precision="float32"), (300, 301, 302), 3000
    torch.manual_seed(0)
    settings = {"do_sample": True, "top_k": 4, "max_new_tokens": 3, "eos_token_id": None}
    theirs = stock(options).generate(torch.tensor([prefix] * draws), **settings)[:, -3:].tolist()
    model = options.load()
    never = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=model.device)

    def p_value(top_k):
        # Every other row has a longer prefix, so that the compared ones are padded.
        prefixes = [prefix, (303, 304, 305, 306, 307)] * draws
        ours = sample(model, prefixes, [3] * 2 * draws, range(2 * draws), never, top_k, 1.0)[::2]
        counts = pd.DataFrame([Counter(map(str, side)) for side in (ours, theirs)]).fillna(0)
        return chi2_contingency(counts).pvalue

    assert p_value(4) > 0.01
    assert max(p_value(3), p_value(5)) < 1e-6


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_keeps_the_distribution(name):
    options = HFModel(name, precision="bfloat16")
    ids = load_tokenizer(options.name)(f'"{TEXTS[1]}." "', return_tensors="pt").input_ids

    def probabilities(model):  # labels give an encoder-decoder something to read
        text = ids.to(model.device)
        return model(text, labels=text).logits[0].float().softmax(-1).cpu()

    ours, exact = probabilities(options.load()), probabilities(stock(options))
    assert (ours - exact).abs().sum(-1).mean() / 2 < 0.025  # in total variation


def test_two_token_outputs_follow_the_top_k_distribution(tiny):
    model, draws = HFModel(tiny("causal"), precision="float32").load(), 4000

    def top(*ids):
        logits, tokens = model(torch.tensor([ids], device=model.device)).logits[0, -1].topk(3)
        return zip(tokens.tolist(), (logits.double() / 0.5).softmax(0).tolist(), strict=True)

    exact = {(a, b): p * q for a, p in top(300) for b, q in top(300, a)}
    never = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=model.device)
    drawn = sample(model, [(300,)] * draws, [2] * draws, range(draws), never, 3, 0.5)
    counts = Counter(map(tuple, drawn))
    assert set(counts) == set(exact)
    assert chisquare([counts[k] for k in exact], [draws * p for p in exact.values()]).pvalue > 0.01


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_an_output_depends_on_its_seed_and_not_on_the_batch(tiny, kind):
    model = HFModel(tiny(kind), precision="float32")
    together = generate(model, TEXTS, range(4))
    alone = [generate(model, [t], [seed])[0] for seed, t in enumerate(TEXTS)]
    assert together == alone
    assert together[0] != together[3]


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_padding_is_not_multiplied_and_changes_no_logit(tiny, kind):
    model, prefixes = HFModel(tiny(kind), precision="float32").load(), [(300,), (301,) * 9]
    packed = [layer for layer in model.modules() if isinstance(layer, PackedLinear)]
    if not packed:
        pytest.skip("this hardware has no packed layers")

    def logits(prefixes):
        return PartialOutputs(model, prefixes, np.arange(len(prefixes)), 1).next_logits()

    tokens = []
    with packed[0].register_forward_hook(lambda _, x, y: tokens.append(x[0].shape[:-1].numel())):
        together = logits(prefixes)
    assert tokens == [1 + 9]
    torch.testing.assert_close(together, torch.cat([logits([prefix]) for prefix in prefixes]))


def test_splitting_a_batch_to_fit_memory_changes_no_output(tiny, monkeypatch):
    model = HFModel(tiny("causal"), precision="float32")
    whole = generate(model, TEXTS * 3, range(12))
    monkeypatch.setattr("morl_lib.engine.sampler.token_budget", lambda _: 30)
    assert generate(model, TEXTS * 3, range(12)) == whole


@pytest.mark.parametrize("stop", [STOPS["paper"], STOPS["sentence"]])
def test_stopping_early_changes_no_output(stop):
    model, texts = HFModel("distilbert/distilgpt2", precision="float32"), ['"Hello." "'] * 16
    stopped, whole = (generate(model, texts, range(16), s) for s in (stop, None))
    assert sum(map(len, stopped)) < sum(map(len, whole))
    assert [tidy_output(t, stop.kept) for t in stopped] == [
        tidy_output(t, stop.kept) for t in whole
    ]


@pytest.mark.parametrize(
    ("raw", "cut"),
    [(' Go hence. Now!" he', "Go hence."), ('Why" not?', "Why"), ('"', ""), ("On, on", "On, on")],
)
def test_sentence_stop(raw, cut):
    task = Task(lambda texts: [raw], {"any": len}, '{prompt} "{input}" "', stop="sentence")
    assert task.generate(pd.DataFrame({"prompt": [""], "input": ["x"]}), [0]) == [cut]


def test_an_input_beyond_the_context_is_named(tiny):
    with pytest.raises(ValueError, match=r"'you you.*holds 512"):
        generate(HFModel(tiny("causal")), ["you " * 300], [0])
