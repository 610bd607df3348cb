"""A user's own model, rewards and params file, and the prompt that they take away."""

import json
import runpy
import sys

import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from test_models import exported, outputs
from toys import INPUTS, echo, has, share_of

from morl_lib import SQL, HFModel, Search, load_run, optimize, rewards, score
from morl_lib.optimizer.search.words import Words
from morl_lib.runs.models import Request
from morl_lib.runs.task import Task
from morl_lib.study.cli import main
from morl_lib.study.study import Study

AWKWARD = ' =$x_1$ <b>"{input}\\n\n\ufffd🙂'
GPT2 = "distilbert/distilgpt2"


@pytest.fixture(params=["sql", "search"])
def learner(request, tiny):
    if request.param == "sql":
        return SQL(policy=tiny("causal"), hidden_size=64, samples=1, learning_rate=0.003)
    return Search(tokenizer=tiny("causal"), candidates=32)


def test_length_and_chrf_known_values():
    texts = ["", "a b", "a b c d", "a b c d e f g h"]
    assert rewards.length(4)(texts, texts, None) == [0, 0.5, 1, 0.5]
    assert rewards.length(most=4)(texts, texts, None) == [0, 1, 1, 0.5]
    assert rewards.length(most=3, unit="characters")(texts, texts, None) == [0, 1, 3 / 7, 0.2]
    # For "ab" against "abc", precision is 1, and recall is 2/3 for letters and 1/2 for pairs.
    expected = [5 * 7 / 12 / (4 + 7 / 12), 1, 0]
    outputs, targets, others = ["ab", "abc", ""], ["abc"] * 3, ["x"] * 3
    assert rewards.chrf()(outputs, others, targets) == pytest.approx(expected)
    assert rewards.chrf("input")(outputs, targets, others) == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [{"num_labels": 1}, {"problem_type": "multi_label_classification"}, {"pad_token_id": None}],
)
def test_any_classifier_scores_as_its_pipeline_does(tiny, tmp_path, options):
    config = transformers.AutoConfig.from_pretrained(
        tiny("causal"), initializer_range=0.3, **options
    )
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny("causal")).save_pretrained(tmp_path)
    texts, stock = ["you", "for you and me"], transformers.pipeline("text-classification", tmp_path)
    expected = [{s["label"]: s["score"] for s in stock(t, top_k=None)}["LABEL_0"] for t in texts]
    reward = rewards.classifier(str(tmp_path), "label_0", precision="float32")
    *ours, blank = reward([*texts, ""], [], None)
    assert ours == pytest.approx(expected, abs=1e-4)
    assert 0 < blank < 1


@pytest.mark.parametrize(
    ("name", "options", "stop"),
    [
        ("causal", {}, "sentence"),
        ("google/flan-t5-small", {"max_new_tokens": 7}, None),
        ("chat", {}, None),
        ("chat", {"chat": False}, None),
    ],
)
def test_exported_code_writes_the_outputs_that_were_scored(tiny, tmp_path, name, options, stop):
    """The policy's tokenizer is not the task model's."""
    model = HFModel(name if "/" in name else tiny(name), top_k=1, precision="float32", **options)
    task = {"model": model, "rewards": {"c": rewards.chrf("input")}, "stop": stop}
    task["template"] = '{x} {prompt}: "{input}"'
    small = {"hidden_size": 16, "top_k": 50, "prompts": 12, "samples": 1, "validations": 1}
    learner = SQL(policy=GPT2, **small, replay=0, shortlist=None)
    optimize(
        INPUTS, **task, learner=learner, starting_prompts=AWKWARD, max_samples=32, out=tmp_path
    )
    result = load_run(tmp_path)
    checks = result.outputs.query("split == 'validation'").drop_duplicates(["prompt", "row"])
    assert checks["prompt"].nunique() == 2
    for prompt, rows in checks.groupby("prompt"):
        assert "morl_lib" not in result.export(tmp_path / "prompt.py", prompt)
        generate = runpy.run_path(str(tmp_path / "prompt.py"))["generate"]
        assert rows["input"].map(generate).tolist() == rows["output"].tolist()
    assert checks["output"].nunique() > 1


def test_exported_code_ignores_a_models_own_penalties(tiny, tmp_path):
    tokenizer = tiny_models.tokenizer("<s> $A </s>")
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    config = transformers.BartConfig(vocab_size=len(tokenizer), **sizes, **tiny_models.IDS)
    torch.manual_seed(0)
    bart = transformers.BartForConditionalGeneration(config)
    bart.generation_config.update(forced_bos_token_id=0, no_repeat_ngram_size=1, num_beams=2)
    bart.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = HFModel(tmp_path, top_k=1, precision="float32")
    texts = [f"for you {text}" for text in INPUTS[:3]]
    ours = outputs(model, texts)
    assert list(map(exported(model)["generate"], texts)) == ours
    assert all(ours)


def test_a_functions_prompt_is_exported_with_its_template(learner):
    options = {"model": echo, "rewards": {"a": has('<b>"{input}\\n')}, "learner": learner}
    result, names = optimize(INPUTS, **options, starting_prompts=AWKWARD, max_samples=200), {}
    exec(result.export(), names)
    assert names["fill"]("{prompt}") == AWKWARD + " {prompt}"
    page = result._repr_html_()
    assert "<b>" not in page
    assert all(part in page for part in ("&lt;b&gt;", "mathjax_ignore", "<table", "<img"))


def test_a_chat_model_reads_its_template_once(tiny):
    model, tokenizer = HFModel(tiny("chat")), Words(tiny("chat"), 1).tokenizer
    assert tokenizer.decode(model.prefixes([Request("Hi")])[0]) == "<s>user: Hi</s>reply:\n"
    with pytest.raises(ValueError, match="no chat template"):
        HFModel(tiny("causal"), chat=True).prefixes([Request("Hi")])


def test_long_inputs_are_reported_by_row_before_the_model_loads(tiny, monkeypatch):
    monkeypatch.setattr(HFModel, "load", pytest.fail)
    inputs = ["a", "you " * 300, "b", "the " * 600]
    with pytest.raises(ValueError, match=r"in row 1 needs \d+, .* in row 3 needs .* holds 512"):
        score([""], inputs, model=tiny("causal"), rewards={"a": has()})
    with pytest.raises(ValueError, match=r"in row 0 needs"):
        score(["", "you " * 600], ["a"], model=tiny("causal"), rewards={"a": has()})


@pytest.mark.parametrize("kind", [SQL, Search])
@pytest.mark.parametrize("length", [1, 64])
def test_prompts_of_any_length_may_be_whole_words(tiny, kind, length):
    options = {"prompt_length": length, "shortlist": None}
    small_policy = {"policy": tiny("causal"), "hidden_size": 16, "prompts": 4, "replay": 0}
    options |= small_policy if kind is SQL else {"candidates": 16, "rounds": 2}
    task = {"model": echo, "rewards": {"a": has("a")}, "max_samples": 20 if kind is SQL else 160}
    prompts = optimize(INPUTS, **task, learner=kind(whole_words=True, **options)).outputs["prompt"]
    words = prompts.str.split()
    assert set(words.map(len)) == {length}
    assert words.explode().str.isalpha().all()
    with pytest.raises(ValueError, match="64"):
        kind(prompt_length=65)


def test_long_prompts_of_any_tokens_still_fill_a_race():
    learner = Search(prompt_length=64, shortlist=None, candidates=16, rounds=1)
    result = optimize(INPUTS, model=echo, rewards={"a": has("a")}, learner=learner, max_samples=80)
    assert result.outputs["prompt"].nunique() == 16
    assert max(map(len, map(Words(GPT2, 64).tokens, result.outputs["prompt"]))) == 64


def failing(after, fault):
    """A model that echoes `after` outputs, and then returns `fault()`."""

    def model(texts):
        if len(model.drawn) >= after:
            return fault()
        model.drawn += texts
        return texts

    model.drawn = []
    return model


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("after", [400, 900])
def test_an_interrupt_keeps_the_best_so_far(learner, tmp_path, after):
    model = failing(after, interrupt)
    task = {"rewards": {"you": share_of("you")}, "learner": learner, "max_samples": 3000}
    with pytest.warns(UserWarning, match="Interrupted"):
        result = optimize(INPUTS, model=model, **task, out=tmp_path)
    saved = load_run(tmp_path)
    assert (saved.stop_reason, saved.samples_used) == ("interrupted", len(model.drawn))
    assert saved.best_prompt == result.best_prompt
    assert result.best_prompt.split().count("you") >= 4
    assert "interrupted" in result._repr_html_()
    assert (result.hypervolume > 0) == (not result.front.empty)


@pytest.mark.parametrize("learner", ["sql"], indirect=True)
def test_an_early_interrupt_keeps_a_validated_starting_prompt(learner):
    def after_two(history):
        if len(history) == 2:
            interrupt()

    task = {"model": echo, "rewards": {"you": share_of("you")}, "learner": learner}
    with pytest.warns(UserWarning, match="Interrupted"):
        result = optimize(INPUTS, **task, starting_prompts="mine", callback=after_two)
    assert result.best_prompt == "mine"


def test_references_beyond_the_context_do_not_stop_a_search(tiny):
    data = {"input": INPUTS, "reference": ["you " * 600] * len(INPUTS)}
    learner = Search(
        tokenizer=tiny("causal"), candidates=16, auditions=2, gradient_steps=1, scouts=1
    )
    task = {"model": HFModel(tiny("causal"), room=0), "rewards": {"a": rewards.length(3)}}
    assert optimize(data, **task, learner=learner, max_samples=160).history["step"].max() == 6


def test_an_output_has_as_much_room_as_the_context_leaves(tiny):
    model = HFModel(tiny("causal"), temperature=0, room=600)
    [reply] = model.answer([Request("you " * 490)], None)
    assert reply.input_tokens + reply.output_tokens == model.context()


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: ["one"], "returned 1 outputs"), (lambda: 1 / 0, "division by zero")],
)
def test_an_error_keeps_the_work_so_far(learner, tmp_path, fault, message):
    model = failing(300, fault)
    with pytest.raises(Exception, match=message) as caught:
        optimize(INPUTS, model=model, rewards={"a": has("a")}, learner=learner, out=tmp_path)
    for result in (caught.value.result, load_run(tmp_path)):
        assert (result.stop_reason, len(result.outputs)) == ("error", len(model.drawn))


def test_a_reward_that_turns_bad_is_named_and_the_weights_stay_finite(tiny):
    model = failing(64, lambda: ["poison"] * 32)
    mine = {"mine": lambda texts, *_: [None if t == "poison" else len(t) / 99 for t in texts]}
    learner = SQL(policy=tiny("causal"), hidden_size=16, samples=1)
    with pytest.raises(ValueError, match=r"'mine' returned None.*'poison'") as caught:
        optimize(INPUTS, model=model, rewards=mine, learner=learner)
    assert all(weight.isfinite().all() for weight in caught.value.result.checkpoint.values())


def test_a_reward_that_raises_is_named():
    with pytest.raises(ZeroDivisionError, match="from the reward 'mine'"):
        Task(echo, {"mine": lambda *_: 1 / 0}).judge(pd.DataFrame({"input": ["a"], "output": "b"}))


MODULE = """
def model(texts):
    return [text + " <i>$^$" for text in texts]

def yous(outputs, inputs, references):
    return [min(text.count("you") / 5, 1) for text in outputs]
"""


@pytest.fixture
def params(tiny, tmp_path, monkeypatch):
    """Writes a params file, beside its data and a module of functions."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "rows.csv").write_text("Text;n\n" + "".join(f"=row {i};{i}\n" for i in range(24)))
    yous = {"kind": "function", "path": "mine:yous"}
    many = {"_$^$<b>": yous, "c": {"kind": "chrf", "against": "input"}}
    many |= {f"length {n}": {"kind": "length", "most": n} for n in (4, 8)}
    task = {"data": "rows.csv", "input_column": "text", "rewards": many}
    task["model"] = {"kind": "function", "path": "mine:model"}

    def write(**changes):
        profile = {"max_samples": 200, "search": {"tokenizer": tiny("causal"), "candidates": 16}}
        profile |= {
            "sql": {"policy": tiny("causal")},
            "evaluation": {"fluency": {"name": tiny("causal")}},
        }
        profile["tasks"] = {"many": task | changes, "one": task | {"rewards": {"yous": yous}}}
        (tmp_path / "own.yaml").write_text(json.dumps(profile))
        return str(tmp_path / "own.yaml")

    return write


def test_a_task_in_a_params_file_runs_through_the_notebooks(params, tmp_path):
    main(["study", params(), "--out", str(out := tmp_path / "out")])
    table = pd.read_csv(out / "table1.csv").set_index(["task", "method"])["yous"]["one"]
    assert table.index.tolist() == ["search-product", "no prompt"]
    assert table["search-product"] > table["no prompt"] == 0
    assert (out / "pairwise-many.png").exists()

    (tmp_path / "mine.py").unlink()
    del sys.modules["mine"]
    main(["report", str(out)])
    report = (out / "report.html").read_text(encoding="utf-8")
    assert "mine" not in sys.modules
    assert "_$^$&lt;b&gt;" in report
    assert "<i>" not in report


def test_a_params_files_splits_are_disjoint(params, tmp_path):
    (tmp_path / "test.txt").write_text("=row 3\nnew\n")
    for changes, sizes in [({}, [14, 4, 6]), ({"test": {"path": "test.txt"}}, [18, 5, 2])]:
        splits = Study.open(params(**changes)).splits("many").values()
        assert list(map(len, splits)) == sizes
        assert pd.concat(splits)["input"].is_unique


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"kind": "function", "path": "mine:modle"}}, "Cannot import 'mine:modle'"),
        ({"rewards": {"b": {"kind": "bleu"}}}, "'b' needs a `reference`"),
        ({"template": "{prompt}"}, "has no {input}"),
        ({"input_column": "input"}, "no header with a column 'input'"),
        ({"data": None}, "either a built-in `corpus` or your own files"),
        ({"test": "rows.csv"}, "Every train input is also a test input"),
    ],
)
def test_a_bad_task_is_refused_before_any_notebook_runs(params, tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        main(["study", params(**changes), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
