import pandas as pd
import pytest
import torch
from precisions import force
from transformers import LlamaConfig

from morl_lib import HFModel
from morl_lib.engine import pretrained
from morl_lib.engine.kernels import Int8Linear
from morl_lib.optimizer.search.scout import Likelihood
from morl_lib.optimizer.search.words import Words
from morl_lib.runs.identity.provenance import provenance
from morl_lib.study import stand_in
from morl_lib.study.profile import load_profile

AMD, INTEL = {"cpu_name": "AMD EPYC"}, {"cpu_name": "Intel Xeon"}
GPT2 = "distilbert/distilgpt2"


@pytest.mark.parametrize(
    ("cpu", "asked", "used"),
    [
        (AMD, "auto", "float32"),
        (AMD, "bfloat16", "bfloat16"),
        (AMD | {"avx512_bf16": True}, "auto", "bfloat16"),
        (AMD | {"avx512_bf16": True}, "float32", "float32"),
        (INTEL | {"avx512_bf16": True}, "auto", "float32"),
        (INTEL | {"avx512_bf16": True, "amx_bf16": True}, "auto", "bfloat16"),
        (INTEL | {"avx_vnni": True}, "auto", "float32"),
        (INTEL | {"avx_vnni": True}, "int8", "int8"),
        (AMD, "int8", "float32"),
        (AMD | {"avx2": True}, "int8", "float32"),
        (AMD | {"avx2": True}, "int7", "int7"),
        (INTEL | {"avx2": True, "avx_vnni": True}, "int7", "int8"),
    ],
)
def test_precision_follows_the_hardware(cpu, asked, used, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    monkeypatch.setattr(pretrained, "can_pack", lambda *_: True)
    assert pretrained.resolve_precision(asked, GPT2) == used


@pytest.mark.parametrize(("asked", "same"), [("float32", True), ("auto", False)])
def test_a_float32_stand_in_learns_the_same_on_a_processor_with_bfloat16(
    asked, same, tiny, monkeypatch
):
    settings = {"label": "modern", "corpus": "style-sample", "pairs": 16, "precision": asked}
    options, heads = stand_in.StandIn(model=tiny("encoder"), **settings), []
    tokenizer = pretrained.load_tokenizer(options.model)
    pairs, _ = stand_in.pairs_of(options)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for cpu in (AMD, AMD | {"avx512_bf16": True}):
        monkeypatch.setattr(torch.cpu, "get_capabilities", cpu.copy)
        heads.append(stand_in.fine_tune(options, tokenizer, pairs).classifier.dense.weight)
    assert torch.equal(*heads) == same


def test_an_architecture_that_cannot_be_packed_is_not_said_to_run_in_int8(monkeypatch):
    monkeypatch.setattr(pretrained, "QUANTISABLE", {"t5"})
    assert pretrained.resolve_precision("int8", GPT2) == pretrained.resolve_precision("auto")


@pytest.mark.parametrize("asked", pretrained.BITS)
@pytest.mark.parametrize("cpu", [AMD | {"avx2": True}, INTEL | {"avx_vnni": True}])
def test_llama_is_kept_from_integers(cpu, asked, tmp_path, monkeypatch):
    LlamaConfig().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert pretrained.resolve_precision(asked, str(tmp_path)) == "float32"


@pytest.mark.parametrize(("native", "used"), [(True, "bfloat16"), (False, "float32")])
def test_a_gpu_that_only_emulates_bfloat16_runs_in_float32(native, used, monkeypatch):
    def is_supported(including_emulation=True):
        return native or including_emulation

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
    assert pretrained.resolve_precision("auto") == used


def test_training_precision_is_recorded_and_leaves_reported_scores_alone():
    settings = load_profile("tiny", "tasks.translation.training_precision=bfloat16")
    translation = settings.tasks["translation"]
    for task, used in [(translation.task(), "float32"), (translation.training_task(), "bfloat16")]:
        models = provenance(task.pretrained(), {})["models"]
        assert [model["precision"] for model in models.values()] == [used] * 3


@pytest.mark.parametrize(("precision", "within"), [("int8", 0.02), ("int7", 0.03)])
def test_integers_survive_a_large_channel_and_a_large_row(precision, within, tiny, monkeypatch):
    force(precision, tiny("causal"), monkeypatch)
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(64, 32).T, torch.randn(32), torch.randn(80, 64)
    rows[:, 3] += 500
    rows[-1] *= 100
    exact = torch.nn.functional.linear(rows, weight, bias)
    errors = Int8Linear(weight, bias, rows[:40], pretrained.BITS[precision])(rows) - exact
    assert errors[40:-1].std() < within * exact[40:-1].std(0).mean()


@pytest.mark.parametrize("precision", pretrained.BITS)
def test_a_model_in_integers_has_its_layers_replaced(precision, tiny, monkeypatch):
    force(precision, tiny("causal"), monkeypatch)
    model = HFModel(tiny("causal"), precision=precision).load()
    assert isinstance(model.transformer.h[0].mlp.c_fc, Int8Linear)


def test_int8_is_refused_for_reported_scores():
    with pytest.raises(ValueError, match=r"int8 is too rough.*training_precision"):
        load_profile("tiny", "tasks.style.rewards.content.precision=int8")


def test_precisions_that_come_to_the_same_share_one_model(tiny, monkeypatch):
    monkeypatch.setattr(pretrained, "can_pack", lambda *_: False)
    assert HFModel(tiny("causal"), precision="int8").load() is HFModel(tiny("causal")).load()


def test_an_int8_model_gives_gradients_through_a_copy(tiny, monkeypatch):
    name = tiny("causal")
    force("int8", name, monkeypatch)
    likelihood = Likelihood(HFModel(name, precision="int8"), "{prompt} {input}", Words(name, 2))
    targets = pd.DataFrame({"input": ["the dog"], "output": ["you and me"]})
    assert likelihood.gradient([300, 301], targets).norm(dim=1).min() > 0
