"""Task models and rewards as people really bring them."""

import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers as hf
from bert_score import BERTScorer, scorer
from kills import assert_same
from toys import INPUTS, echo, has

from morl_lib import SQL, HFModel, Prompt, Search, compare, load_run, optimize, rewards, score
from morl_lib.engine import sampler
from morl_lib.optimizer.search.words import Words
from morl_lib.policy import Policy
from morl_lib.runs.models import Request
from morl_lib.runs.task import Task
from morl_lib.study.explorer import Explorer
from morl_lib.study.profile import load_profile

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def outputs(model, texts, **task):
    pairs = pd.DataFrame({"prompt": "", "input": texts})
    return Task(model, {"a": has()}, **task).for_data().generate(pairs, list(range(len(texts))))


def exported(model, prompt="", **task):
    params = Task(model, {"a": has()}, **task).for_data().describe()
    exec(Prompt(prompt).from_run(params).export(), names := {})
    return names


def test_the_tokenizers_end_token_ends_an_output(tiny, tmp_path):
    [whole] = outputs(HFModel(tiny("causal"), temperature=0), ["you"])
    folder, words = shutil.copytree(tiny("causal"), tmp_path / "model"), whole.split()
    end = next(word for word in words[1:] if word != words[0])
    hf.AutoTokenizer.from_pretrained(folder, eos_token=f"Ġ{end}").save_pretrained(folder)
    model = HFModel(folder, temperature=0, precision="float32")
    expected = " ".join(words[: words.index(end)])
    assert outputs(model, ["you"]) == [expected] == [exported(model)["generate"]("you")]


def test_a_temperature_of_0_is_greedy_and_each_output_is_drawn_once(tiny, monkeypatch):
    asked, generate = [], HFModel.generate
    monkeypatch.setattr(HFModel, "generate", lambda *a: asked.extend(a[1]) or generate(*a))
    model = HFModel(tiny("causal"), temperature=0)
    evidence = compare(["a", "b", "a"], INPUTS, model=model, rewards={"a": has()}, samples=50)
    assert (len(asked), len(evidence.outputs)) == (2 * 12, 3 * 12 * 50)
    assert outputs(model, INPUTS) == outputs(HFModel(tiny("causal"), top_k=1), INPUTS)


def test_stop_at_a_line_passes_over_blank_ones():
    replies = ["\n \nyes.\r\nInput: b", "a. b\nc"]
    assert outputs(lambda _: replies, ["a", "b"], stop="line") == ["yes.", "a. b"]
    model = HFModel("distilbert/distilgpt2", temperature=0, precision="float32", max_new_tokens=24)
    texts, task = (
        ["The end.\n", "Input: a\nOutput: b\nInput: c\nOutput:"],
        {"template": "{prompt}{input}"},
    )
    whole = [reply.output for reply in model.answer(list(map(Request, texts)), None)]
    assert whole[0].startswith("\n")
    expected = [text.strip().split("\n")[0].strip() for text in whole]
    assert outputs(model, texts, **task, stop="line") == expected
    assert list(map(exported(model, **task, stop="line")["generate"], texts)) == expected


def test_a_system_message_is_read_and_exported(tiny):
    model = HFModel(tiny("chat"), system="Be kind.", temperature=0, precision="float32")
    assert model.wrap([Request("Hi")], True) == ["<s>system: Be kind.</s>user: Hi</s>reply:\n"]
    assert outputs(model, INPUTS[:2]) == list(map(exported(model)["generate"], INPUTS[:2]))
    with pytest.raises(ValueError, match="no chat template"):
        outputs(HFModel(tiny("causal"), system="Be kind."), ["a"])


def reasoner(tiny, tmp_path, monkeypatch, opening, answer="Oslo", **options):
    """A chat model that reasons for 150 tokens. Its template ends in `opening`."""
    folder = shutil.copytree(tiny("chat"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }} reply: " + opening)
    model = HFModel(folder, **options)
    tokenizer = model.tokenizer()

    def script(prefix):
        read = tokenizer.decode(prefix)
        thought = "<think>" * ("<think>" not in read) + " the" * 150 + "</think>"
        [tokens] = model.bare_tokens([thought * ("reply:" in read) + answer])
        return [*tokens, tokenizer.eos_token_id]

    def sample(_, prefixes, limits, *rest):
        return [script(prefix)[:limit] for prefix, limit in zip(prefixes, limits, strict=True)]

    monkeypatch.setattr(sampler, "sample", sample)
    return model


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_a_model_has_room_to_reason_whoever_opens_the_tag(tiny, tmp_path, monkeypatch, opening):
    model = reasoner(tiny, tmp_path, monkeypatch, opening)
    assert outputs(model, ["a", "b", "a"]) == ["Oslo"] * 3


def test_a_local_judge_has_room_to_reason(tiny, tmp_path, monkeypatch):
    model = reasoner(tiny, tmp_path, monkeypatch, "<think>", "Score: 8", max_new_tokens=4)
    [reply] = model.as_helper(64).answer([Request("Judge.")], None)
    assert reply.output.endswith("</think>Score: 8")


@pytest.mark.parametrize("raw_first", [True, False])
def test_plain_text_may_share_a_batch_with_an_open_tag(tiny, tmp_path, monkeypatch, raw_first):
    model = reasoner(tiny, tmp_path, monkeypatch, "<think>")
    replies = model.answer([Request("a", raw=raw_first), Request("a", raw=not raw_first)], None)
    assert [reply.output.startswith("<think>") for reply in replies] == [not raw_first, raw_first]


@pytest.mark.parametrize(("options", "text"), [({"max_new_tokens": 99}, "a"), ({}, "a" * 195)])
def test_reasoning_that_is_cut_off_is_named(tiny, tmp_path, monkeypatch, options, text):
    model = reasoner(tiny, tmp_path, monkeypatch, "<think>", " the" * 200, **options)
    with pytest.warns(UserWarning, match="while reasoning.*Raise `max_new_tokens`.*512"):
        [reply] = model.answer([Request(text)], None)
    assert reply.cut_off


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("{% if m.role != 'system' %}[{{ m.content }}]{% endif %}", "[Hi\n\nHi]"),
        ("{{ raise_exception('no') if m.role == 'system' }}[{{ m.content }}]", "[Hi\n\nHi]"),
        ("[{{ m.content | upper }}]", "[HI][HI]"),
    ],
)
def test_no_chat_template_loses_the_system_message(tiny, tmp_path, line, read):
    folder = shutil.copytree(tiny("chat"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}" + line + "{% endfor %}")
    model = HFModel(folder, system="Hi")
    assert model.wrap([Request("Hi")], True) == [read]
    [ids] = exported(model, template="{prompt}{input}")["tokens_of"]("Hi")
    assert model.tokenizer().decode(ids) == read


def test_exported_code_has_room_to_reason(tiny, tmp_path, monkeypatch):
    names = exported(reasoner(tiny, tmp_path, monkeypatch, "<think>"))

    def generate(ids, max_new_tokens, **_):
        [tokens] = sampler.sample(None, ids.tolist(), [max_new_tokens])
        return torch.tensor([ids[0].tolist() + tokens])

    monkeypatch.setattr(names["model"], "generate", generate)
    assert names["generate"]("a") == "Oslo"


def test_no_special_token_may_enter_a_prompt(tiny, tmp_path):
    words = Words(SMOL, 5)
    assert not any(words.is_allowed(token) for token in words.tokenizer.added_tokens_decoder)
    folder = shutil.copytree(tiny("causal"), tmp_path / "model")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["Ġyou"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    left_out = set(range(len(tokenizer))) - set(
        Policy(str(folder), 5, 8, False, True, 0).allowed.tolist()
    )
    assert left_out == {0, 1, 2, tokenizer.convert_tokens_to_ids("Ġyou")}


def test_a_masked_model_is_told_how_to_be_used(tiny):
    with pytest.raises(ValueError, match=r"masked model.*labels="):
        score([""], ["a"], model="distilbert/distilroberta-base", rewards={"a": has()})
    with pytest.raises(ValueError, match="policy needs a causal model"):
        SQL(policy=tiny("encoder")).new_policy(0)


@pytest.mark.parametrize("kind", [dict.fromkeys, set, lambda texts: pd.DataFrame({"a": texts})])
def test_a_model_must_return_its_outputs_in_order(kind):
    with pytest.raises(TypeError, match="must return a list of strings"):
        outputs(kind, ["a"])


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([0.5], dtype=torch.bfloat16),
        torch.tensor([0.5], requires_grad=True),
        [torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)],
        pd.Series([0.5], index=[7]),
    ],
)
def test_a_reward_may_return_any_kind_of_numbers(values):
    assert (
        score([""], ["a"], model=echo, rewards={"r": lambda *_: values}, samples=1)["r"][0] == 0.5
    )


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_bertscore_reads_the_encoder_of_an_encoder_decoder(kind, tmp_path, monkeypatch):
    name, texts = (
        "google/flan-t5-small",
        [["This is a cat", "no"], ["A cat sat on a mat", "yes sir"]],
    )
    if kind == "bart":
        tokenizer, name = (
            hf.AutoTokenizer.from_pretrained("distilbert/distilroberta-base"),
            str(tmp_path / "b"),
        )
        sizes = {"d_model": 16, "encoder_layers": 3, "decoder_layers": 1, "init_std": 0.5}
        torch.manual_seed(0)
        hf.BartModel(hf.BartConfig(**sizes)).save_pretrained(name)
        tokenizer.save_pretrained(name)
    load = hf.AutoTokenizer.from_pretrained
    monkeypatch.setattr(scorer, "get_tokenizer", lambda *_: load(name, add_prefix_space=True))
    # One pair at a time: in a batch the package lets a token match padding, at a similarity of 0.
    expected = (
        BERTScorer(model_type=name, num_layers=2, device="cpu")
        .score(*texts, batch_size=1)[2]
        .tolist()
    )
    ours = rewards.bertscore(name, layer=2, baseline=0, precision="float32")(*texts, None)
    assert ours == pytest.approx([max(score, 0) for score in expected], abs=1e-4)


def test_text_without_spaces_is_counted_by_its_characters():
    output, reference = ["我今天很高兴能见到你们"], ["我今天很高兴能见到他们"]
    assert rewards.bleu(tokenize="zh")(output, output, reference) == pytest.approx([10 / 11])
    assert rewards.bleu()(output, output, reference) == pytest.approx([10 / 11])
    assert rewards.length(most=5)(output, output, None) == pytest.approx([5 / 11])


def test_built_in_rewards_take_the_best_reference(tiny):
    encoder = rewards.bertscore(tiny("encoder"), layer=1, baseline=0, precision="float32")
    goals = {"e": rewards.exact(), "b": rewards.bleu(), "c": rewards.chrf(), "s": encoder}
    data = {"input": ["the dog", "my house"], "reference": [["a cat", "the dog"], ["my house"]]}
    table = score([""], data, model=echo, rewards=goals, samples=1)
    assert table[list(goals)].iloc[0].tolist() == pytest.approx([1] * 4, abs=1e-4)


def test_an_xlnet_classifier_works_where_auto_is_bfloat16(tmp_path, monkeypatch):
    tokenizer = tiny_models.tokenizer("$A </s>")
    config = hf.XLNetConfig(vocab_size=len(tokenizer), d_model=16, n_layer=1, n_head=2, d_inner=16)
    hf.XLNetForSequenceClassification(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", {"cpu_name": "AMD", "avx512_bf16": 1}.copy)
    assert 0 < rewards.classifier(tmp_path, "label_0")(["you"], [""], None)[0] < 1
    with pytest.raises(ValueError, match="precision='float32'"):
        rewards.classifier(tmp_path, "label_0", precision="bfloat16").load()


@pytest.mark.parametrize("kind", ["sql", "search"])
def test_torchs_global_state_is_neither_changed_nor_relied_on(tiny, tmp_path, kind):
    def learn(copy):
        folder = shutil.copytree(tiny("causal"), tmp_path / copy)  # so that it loads afresh
        learner = SQL(policy=folder, hidden_size=16, prompts=4)
        if kind == "search":
            learner = Search(
                tokenizer=folder, candidates=16, gradient_steps=2, auditions=4, scouts=1
            )
        goals = {"c": rewards.chrf("input")}
        return optimize(INPUTS, model=folder, rewards=goals, learner=learner, max_samples=160)

    before = torch.get_rng_state()
    usual = learn("one")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(99)
    with torch.inference_mode():
        assert_same(learn("other"), usual)


def test_every_path_may_start_with_a_tilde(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("MORL_CACHE_DIR", "~/cache")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("causal"), home / "model")
    (home / "rows.txt").write_text("\n".join(INPUTS))
    learner = Search(tokenizer="~/model", candidates=16, scouts=0)
    task = {"model": "~/model", "rewards": {"a": rewards.length(3)}, "learner": learner}
    optimize("~/rows.txt", **task, max_samples=80, out="~/runs/a")
    load_run("~/runs/a").export("~/prompt.py")
    assert runpy.run_path(str(home / "prompt.py"))["generate"]("you")
    assert Explorer("~/runs").runs.options == ("a",)
    assert list(tmp_path.iterdir()) == [home]


def test_a_params_file_that_repeats_a_key_names_its_line(tmp_path):
    lines = ["tasks:", " t:", "  rewards:", "   length: {}", "   length: {}"]
    (tmp_path / "p.yaml").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=r"(?s)'length' of line 4 is repeated.*line 5"):
        load_profile(tmp_path / "p.yaml")


@pytest.mark.parametrize("name", ["seeds", "method", "example", "task", "BLEU_min", "second BLEU"])
def test_a_reward_that_would_take_a_tables_column_is_refused_at_the_start(name):
    with pytest.raises(ValueError, match=f"cannot be named '{name}'"):
        load_profile("tiny", f"tasks.translation.rewards.{name}={{kind: bleu}}")


def test_known_values_of_the_rewards_that_need_no_model():
    outputs, references = [" Yes ", "yes!", "no", "?"], ["Yes", "Yes", "Yes", "!"]
    assert rewards.exact()(outputs, outputs, references) == [1, 0, 0, 0]
    assert rewards.exact(loose=True)(outputs, outputs, references) == [1, 1, 0, 0]
    prompts = ["", "a b", "a b c d"]
    assert rewards.prompt_length(2)(prompts, prompts, None, prompts=prompts) == [1, 1, 0.5]
    by_tokens = rewards.prompt_length(2, tokenizer="distilbert/distilgpt2")
    assert by_tokens([""], [""], None, prompts=["a,b,"]) == [0.5]
    outputs = ["O, you are KIND!", "Kind you are.", "Thou art kind.", ""]
    assert rewards.not_copied()(outputs, ["You are kind."] * 4, None) == [0, 0, 1, 1]
    swapped = ["Ye are kind.", "Ye art kind."]
    assert rewards.not_copied(skip=1)(swapped, ["You are kind."] * 2, None) == [0, 1]
    outputs, prompts = (
        ["So say it in French: oui", "Say it in time", "oui"],
        ["Say it in French:"] * 3,
    )
    assert rewards.not_echoed()(
        outputs, ["yes", "say it in a while", "yes"], None, prompts=prompts
    ) == [0, 1, 1]


def test_fluency_prefers_a_sentence_to_its_words_shuffled():
    texts = [
        "The room was clean and the staff were kind.",
        "kind the were and. room clean The",
        " ",
    ]
    good, bad, blank = rewards.fluency()([*texts, texts[0]], texts, None)[:3]
    assert good > 0.8 > 0.3 > bad > blank == 0


def test_a_reward_gets_the_prompts_and_columns_that_it_asks_for():
    def mine(outputs, inputs, references, *, prompts, choices, unused=None):
        seen.append((outputs, prompts, choices))
        return np.ones(len(outputs))

    seen, data = [], {"input": ["q {choices}"], "choices": [["x", "y"]]}
    task = {"model": echo, "rewards": {"r": mine}, "template": "{prompt}|{input}|{choices}"}
    score(["p"], data, **task, columns=["choices"], samples=1)
    assert seen == [(["p|q {choices}|x, y"], ["p"], [["x", "y"]])]
    fill = exported(echo, "p", template=task["template"], columns=("choices",))["fill"]
    assert [fill("q {choices}", choices=["x", "y"])] == seen[0][0]
    with pytest.raises(ValueError, match=r"'r' asks for `choices`.*`columns`"):
        score(["p"], data, **task | {"template": "{prompt}|{input}"})
