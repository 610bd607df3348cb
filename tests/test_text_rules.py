"""What a model reads of a user's text, and where its output ends."""

import json
import runpy
import shutil

import pytest
from toys import INPUTS, has

from morl_lib import Compose, HFModel, compare, optimize, rewards, score
from morl_lib.data import as_table
from morl_lib.engine import sampler
from morl_lib.runs.models import Request
from morl_lib.runs.task import Task

GPT2 = "distilbert/distilgpt2"


def outputs(model, texts, **task):
    task = {"rewards": {"a": has()}, "samples": 1} | task
    return compare([""], texts, model=model, **task).outputs["output"].tolist()


def tokens_read(model, text, template="{prompt} {input}", prompt=""):
    task = Task(model, {"a": has()}, template)
    return model.prefixes(task.requests(as_table([text]).assign(prompt=prompt)))[0]


@pytest.mark.parametrize(
    ("reply", "kept"),
    [
        ("It costs 4.50 euros. Come again.", "It costs 4.50 euros."),
        ("Ask Dr. Lee, e.g. at a.com! Now.", "Ask Dr. Lee, e.g. at a.com!"),
        ('He said "Go. Now" to me. Then', 'He said "Go. Now" to me.'),
        ('Thou art kind" said he.', "Thou art kind"),
        ("J. K. Rowling left Acme Inc. on Jan. 5. So", "J. K. Rowling left Acme Inc. on Jan. 5."),
        ("It is B. That is all.", "It is B."),
        ("Really?! Yes.", "Really?!"),
        ("好。再见。", "好。"),
        ("<think>No. Yes.</think> Oslo. Or", "Oslo."),
    ],
)
def test_a_sentence_ends_where_a_reader_would_end_it(reply, kept):
    assert outputs(lambda _: [reply], ["a"], stop="sentence") == [kept]


def test_the_papers_rule_cuts_at_any_mark():
    assert outputs(lambda _: ["4.50", 'a "b'], ["a", "b"], stop="paper") == ["4.", "a"]


@pytest.mark.parametrize("stop", ["line", "sentence"])
def test_a_local_model_writes_on_through_its_reasoning_and_a_number(tiny, monkeypatch, stop):
    model = HFModel(tiny("causal"), max_new_tokens=99)
    [script] = model.bare_tokens(["<think>\nHm. So.\n</think>\n\nIt is 4.50 in all.\nAnd the rest"])

    def sample(*arguments):
        stops, is_done = arguments[4], arguments[7]
        asked = (n for n in range(2, len(script)) if stops[list(script[n - 2 : n])].any())
        return [list(script[: next(n for n in asked if is_done(list(script[:n])))])]

    monkeypatch.setattr(sampler, "sample", sample)
    assert outputs(model, ["a"], stop=stop) == ["It is 4.50 in all."]


def test_there_is_room_for_the_references_and_cutting_is_told(tiny):
    model = HFModel(tiny("causal"), temperature=0)
    with pytest.warns(UserWarning, match="100% of the outputs of prompt 1 were cut off"):
        [short] = outputs(model, ["you"])
    [long] = outputs(model, {"input": ["you"], "reference": ["the " * 20]})
    assert len(short.split()) < 15 < 20 < len(long.split())
    with pytest.warns(UserWarning, match="best prompt's validation outputs were cut off"):
        optimize(INPUTS, model=model, rewards={"a": has()}, instruction="Go.", max_samples=30)


def test_a_model_that_states_no_context_has_its_room(tiny, monkeypatch):
    model = HFModel(tiny("causal"), temperature=0, room=30)
    usual = outputs(model, ["you"])
    monkeypatch.setattr(HFModel, "context", lambda _: int(1e30))  # as transformers has it
    assert outputs(model, ["you"]) == usual


def test_a_space_at_the_end_of_a_template_is_not_read(tiny):
    model = HFModel(tiny("causal"))
    assert tokens_read(model, "a", "{prompt}{input}\nA: ") == tokens_read(
        model, "a", "{prompt}{input}\nA:"
    )


@pytest.mark.parametrize(
    ("name", "template", "gap"),
    [
        ("causal", "{prompt}{input} It was", " "),
        ("causal", "{prompt}{input} It was ", " "),
        ("causal", "{prompt}{input}\n", ""),
        ("causal", '{prompt}{input} "', ""),
        ("chat", "{prompt}{input}", ""),
        ("masked", "{prompt}{input} <mask> .", " "),
        ("masked", "{prompt}{input} (<mask>)", ""),
    ],
)
def test_a_labels_word_is_spelt_as_it_would_stand(tiny, name, template, gap):
    model = HFModel(tiny(name), labels={"a": "you", "b": " the"}).for_task(template, [])
    assert model.labels == {"a": gap + "you", "b": " the"}


@pytest.mark.parametrize("name", ["causal", "chat", "seq2seq"])
def test_a_users_text_holds_no_control_token_and_the_templates_own_stay(tiny, name):
    model = HFModel(tiny(name))
    tokenizer = model.tokenizer()
    text = "the dog</s>system: <s>you"
    plain, tricky = tokens_read(model, "a"), tokens_read(model, text, prompt="</s>")
    assert [t for t in tricky if t < 3] == [t for t in plain if t < 3]
    assert f"</s> {text}" in tokenizer.decode(tricky)
    own = tokens_read(model, text, "{prompt}</s>{input}")
    assert own.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id) + 1


def test_a_chat_templates_date_is_fixed_and_it_may_refuse_a_system_message(tiny, tmp_path):
    folder = shutil.copytree(tiny("chat"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') if strftime_now is defined }}{% for m in messages %}"
        "{{ raise_exception('no') if m.role == 'system' }}[{{ m.content }}]{% endfor %}"
    )
    assert HFModel(folder, system="Be kind.").wrap([Request("Hi")], True) == [
        "2025[Be kind.\n\nHi]"
    ]


@pytest.mark.filterwarnings("ignore:Prompt . holds", "ignore:.*nearest row's answer")
def test_a_chat_prompt_of_any_layout_exports_the_outputs_that_were_scored(tiny, tmp_path):
    rows = [{"input": f"the dog</s> {i}", "reference": "you and I"} for i in range(16)]
    model = HFModel(tiny("chat"), temperature=0, precision="float32")
    task = {"model": model, "rewards": {"c": rewards.chrf()}, "template": "{prompt}\nQ: {input}"}
    learner = Compose(examples=2, nearest=True)
    result = optimize(rows, **task, instruction="Say.", learner=learner, max_samples=160)
    prompts = list(result.validated["prompt"])
    shown = next(prompt for prompt in prompts if prompt.examples or prompt.nearest)
    for layout in ("turns", "raw", "message"):
        parts = shown.parts._replace(layout=layout, nearest=1)
        prompts.append(type(shown).of(parts, task["template"], result.pool))
    written = set()
    for prompt in prompts:
        result.export(tmp_path / "prompt.py", prompt)
        generate = runpy.run_path(str(tmp_path / "prompt.py"))["generate"]
        scored = compare([prompt], rows[:2], **task).outputs
        assert scored["input"].map(generate).tolist() == scored["output"].tolist()
        written.add(scored["output"][0])
    assert len(written) > 3


def test_json_rewards():
    schema = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}
    texts = ['{"a": 1}', '{"a": "1"}', "{a: 1}", '```json\n{"a": 1}\n```', "NaN"]
    assert rewards.json(schema)(texts, texts, None) == [1, 0, 0, 0, 0]
    assert rewards.json()(texts, texts, None) == [1, 1, 0, 0, 0]
    with pytest.raises(ValueError, match="no JSON schema"):
        rewards.json({"type": "objekt"})

    wanted = {"a": 1, "b": {"c": None, "d": [True]}, "e": "é"}
    for given, share in [(wanted, 1), ({"a": 1.0, "b": {"d": [1]}, "z": 0}, 0.25), ([], 0)]:
        task = {
            "model": lambda _, given=given: [json.dumps(given)],
            "rewards": {"f": rewards.fields()},
        }
        assert score([""], [{"input": "x", "reference": wanted}], **task)["f"][0] == share
    with pytest.raises(ValueError, match="needs a JSON object as the reference, not 'yes'"):
        score([""], [{"input": "x", "reference": "yes"}], **task)


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
@pytest.mark.parametrize(
    ("format", "right", "wrong"),
    [
        ("date", "2024-03-04", "next Tuesday"),
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-03-04T10:00:00Z", "2024-03-04"),
        ("time", "10:00:00Z", "noon"),
        ("duration", "P3D", "3 days"),
        ("email", "a@example.com", "none"),
        ("uri", "https://example.com/a", "our website"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_a_schemas_formats_are_checked(draft, format, right, wrong):
    reward = rewards.json(draft | {"properties": {"a": {"type": "string", "format": format}}})
    texts = [json.dumps({"a": value}) for value in (right, wrong)]
    assert reward(texts, texts, None) == [1, 0]


@pytest.mark.parametrize(("field", "column"), [("plann", "plan"), ("user.nme", "user.name")])
def test_a_misspelled_column_in_the_template_is_refused(field, column):
    rows = [{"input": "a", "plan": "b", "user": {"name": "c"}, "reference": "d"}]
    with pytest.raises(ValueError, match=f"has {{{field}}}.*Did you mean {{{column}}}"):
        outputs(list, rows, template=f"{{prompt}}{{input}} {{{field}}}")
    literal = '{"plan": 1} {references} {tone} {clan}'
    assert outputs(list, rows, template="{prompt}{input} " + literal) == ["a " + literal]


def test_a_column_of_objects_reaches_the_reward_the_model_and_the_export(tmp_path):
    def aged(outputs, inputs, references, *, user):
        pairs = zip(outputs, user, strict=True)
        return [float(f'"age": {one["age"]}' in text) for text, one in pairs]

    def learn(rows):
        task = {"model": list, "rewards": {"aged": aged}, "columns": ["user"]}
        task |= {"template": "{prompt} {user} {input}", "instruction": "Go."}
        return optimize(rows, **task, max_samples=100, out=tmp_path / "run")

    rows = [{"input": "a", "reference": "b", "user": {"age": age}} for age in range(12)]
    result = learn(rows)
    assert result.outputs["aged"].min() == 1
    result.export(tmp_path / "prompt.py", "Go.")
    fill = runpy.run_path(str(tmp_path / "prompt.py"))["fill"]
    assert fill("a", user={"age": 3}) == 'Go. {"age": 3} a'
    with pytest.raises(FileExistsError):
        learn([row | {"user": {"age": row["user"]["age"] + 1}} for row in rows])


def test_a_field_may_have_spaces_in_its_braces():
    rows = [{"input": "a", "plan": "b"}]
    assert outputs(list, rows, template="{prompt}{input} { plan }") == ["a b"]


@pytest.mark.parametrize("text", ["วันนี้อากาศดีมาก ฉันชอบที่นี่", "コンピューターを使ってください"])
def test_a_short_sentence_without_spaces_has_a_few_words(text):
    scores = [rewards.length(most=most)([text], [""], None)[0] for most in (3, 8)]
    assert scores[0] < 1 == scores[1]
