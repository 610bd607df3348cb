"""A model is read as its files say, and read again when they change."""

import json
import shutil

import pandas as pd
import pytest
import torch
import transformers as hf
from tiny_models import IDS

from morl_lib import HFModel, rewards
from morl_lib.engine import labels, pretrained
from morl_lib.policy import Policy
from morl_lib.rewards.language import surprise
from morl_lib.runs.identity.weights import matches, record_of


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda kind: shutil.copytree(tiny(kind), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_is_scored_by_what_it_holds_now(tiny, copy):
    def scores(name, label):
        return rewards.classifier(name, label, precision="float32")(["the dog"], [""], None)

    folder = copy("sentiment")
    before = scores(folder, "positive")
    shutil.copytree(tiny("style"), folder, dirs_exist_ok=True)
    assert scores(folder, "modern") == scores(tiny("style"), "modern") != before


def test_a_model_is_loaded_again_only_when_its_own_files_change(tiny, copy):
    folder = copy("causal")
    options = HFModel(folder)
    model = options.load()
    (folder / "training.log").write_text("step 1")
    assert options.load() is model
    assert not options.tokenizer().chat_template
    shutil.copytree(tiny("chat"), folder, dirs_exist_ok=True)
    assert options.load() is not model
    assert options.tokenizer().chat_template


@pytest.mark.parametrize("key", ["eos_token_id", "decoder_start_token_id", "forced_bos_token_id"])
def test_another_token_id_makes_another_model(copy, key):
    folder = copy("seq2seq")
    options = HFModel(folder)
    saved = record_of(options)
    edit(folder / "generation_config.json", top_p=0.5, do_sample=True)
    assert matches(options, saved)
    edit(folder / "generation_config.json", **{key: 300})
    assert not matches(options, saved)
    del saved["token_ids"]  # stored runs may lack them
    assert matches(options, saved)


def test_a_record_of_only_the_revision_matches_until_the_folder_changes(copy):
    folder = copy("causal")
    saved = {"revision": record_of(HFModel(folder))["revision"]}
    assert matches(HFModel(folder), saved)
    edit(folder / "config.json", layer_norm_epsilon=0.1)
    assert not matches(HFModel(folder), saved)


@pytest.mark.parametrize(("kind", "start"), [("causal", "</s>"), ("chat", "<s>")])
def test_a_document_opens_with_the_token_that_the_tokenizer_puts_first(tiny, kind, start):
    reader = HFModel(tiny(kind), precision="float32")
    ids = reader.tokenizer()(f"{start}you and the dog", add_special_tokens=False).input_ids
    stock = hf.AutoModelForCausalLM.from_pretrained(tiny(kind))
    loss = stock(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    [(tokens, nats)] = surprise(reader, pd.Series(["you and the dog"])).to_numpy()
    assert nats / tokens == pytest.approx(loss, abs=1e-4)
    for conditioned in (False, True):
        policy = Policy(tiny(kind), 2, 4, conditioned, repeats=True, seed=0)
        assert policy.context("") == (ids[0],)


def test_an_architecture_that_writes_no_text_is_refused(tmp_path):
    hf.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'vit' model, which cannot be run here"):
        HFModel(tmp_path).load()


@pytest.mark.parametrize("kind", ["masked", "causal", "seq2seq"])
def test_the_likelier_of_two_close_labels_wins_in_bfloat16(kind, tmp_path):
    """Labels 5 and 6 have the same weights, but for one that is a single rounding step apart."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    architecture, auto = {
        "masked": ("roberta", hf.AutoModelForMaskedLM),
        "causal": ("llama", hf.AutoModelForCausalLM),
        "seq2seq": ("t5", hf.AutoModelForSeq2SeqLM),
    }[kind]
    config = hf.AutoConfig.for_model(architecture, vocab_size=40, **sizes, **IDS)
    torch.manual_seed(0)
    model = auto.from_config(config).bfloat16()
    head = model.get_output_embeddings().weight.data
    head[5] = head[6] = torch.randn(32)
    head[5, 0] = 2**-7
    head[6, 0] = 2**-7 + 2**-14
    model.save_pretrained(tmp_path)

    def margins(precision):
        model = pretrained.load_model(auto, str(tmp_path), precision)
        texts = [(token, 7, 8) for token in range(10, 30)]
        if kind == "masked":
            scores = labels.at_masks(model, texts, [0] * len(texts), [5, 6])
        else:
            scores = labels.after(model, texts, [(5,), (6,)])
        return scores[:, 1] - scores[:, 0]

    exact = margins("float32")
    torch.testing.assert_close(margins("bfloat16"), exact, rtol=0, atol=exact.abs().max() / 5)
