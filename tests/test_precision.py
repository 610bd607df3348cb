import pytest
import torch
from toys import INPUTS

from morl_lib import SQL, HFModel, optimize, rewards
from morl_lib.engine import pretrained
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
    ],
)
def test_precision_follows_the_hardware(cpu, asked, used, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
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


@pytest.mark.parametrize("asked", ["int8", "int7"])
def test_an_integer_precision_means_auto(tiny, asked):
    assert HFModel(tiny("causal"), precision=asked) == HFModel(tiny("causal"))


def test_a_run_that_was_saved_in_int8_is_the_same_run(tiny, tmp_path):
    def run():
        model = HFModel(tiny("causal"), precision="int8", max_new_tokens=2)
        learner = SQL(policy=tiny("causal"), hidden_size=8, prompts=2, shortlist=None)
        task = {"model": model, "rewards": {"short": rewards.length(most=3)}}
        return optimize(INPUTS, **task, learner=learner, max_samples=40, out=tmp_path)

    first = run()
    path = tmp_path / "params.json"
    path.write_text(path.read_text().replace('"precision": "auto"', '"precision": "int8"'))
    assert "int8" in path.read_text()
    assert run().seconds == first.seconds


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_export_runs_in_the_runs_precision(tiny, precision):
    model = HFModel(tiny("causal"), precision=precision, temperature=0, max_new_tokens=4)
    task = {"model": model, "rewards": {"short": rewards.length(most=3)}}
    result = optimize(INPUTS, **task, learner=lambda trials: ["thou"], max_samples=40)
    exec(result.export(), names := {})
    assert names["model"].dtype == getattr(torch, precision)
    checks = result.outputs.query("prompt == 'thou'")
    assert list(map(names["generate"], checks["input"])) == checks["output"].tolist()
