"""A hosted model, against stand-in servers on loopback: its faults, its cost and its key."""

import json
import runpy
import sys
import threading
import time
from collections import Counter
from functools import partial

import pytest
from servers import refuses, says
from toys import has

from morl_lib import SQL, Compose, Endpoint, Search, compare, load_run, optimize, rewards
from morl_lib.study.evaluation import evaluate
from morl_lib.study.study import Study

KEY = "sk-only-for-this-test"
PRICE = (5, 50)  # so that every reply costs $0.001
ROWS = [{"input": f"word{i}", "plan": "ab"[i % 2], "reference": f"WORD{i}"} for i in range(40)]
TASK = {"template": "{prompt}\nPlan: {plan}\n{input}", "rewards": {"right": rewards.exact()}}


def imitate(request):
    """It shouts once it has been shown an example."""
    word = request["text"].split()[-1]
    return word.upper() if len(request.get("messages", [])) > 2 else word


def outputs(model, texts, **task):
    task = {"rewards": {"a": has("a")}, "template": "{prompt}{input}"} | task
    return compare([""], texts, model=model, **task).outputs["output"].tolist()


def learn(model, **options):
    return optimize(
        ROWS, **TASK | {"instruction": "Shout.", "max_samples": 200} | options, model=model
    )


def test_limits_errors_time_outs_and_empty_answers_are_retried_and_order_is_kept(serve):
    def answer(request):
        text = request["text"]
        tries[text] += 1
        if tries[text] == 1 and text == "slow":
            time.sleep(0.6)
        faults = {"429": refuses("Slow down", 429), "500": refuses("", 500), "none": (200, {})}
        return faults[text] if tries[text] < 3 and text in faults else text.upper()

    tries = Counter()
    texts = ["slow", "429", "500", "none", "a"]
    assert outputs(Endpoint("m", serve(answer).url, timeout=0.3), texts) == list(
        map(str.upper, texts)
    )
    assert [tries[text] for text in texts[1:4]] == [3, 3, 3]


def test_as_many_requests_are_in_flight_as_concurrency_allows(serve):
    def answer(request):
        with lock:
            flying.append(flying[-1] + 1)
        barrier.wait(10)
        with lock:
            flying.append(flying[-1] - 1)
        return "a"

    flying, lock, barrier = [0], threading.Lock(), threading.Barrier(4)
    outputs(Endpoint("m", serve(answer).url, concurrency=4, retries=0), list("abcdefghijkl"))
    assert max(flying) == 4


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (refuses("It was filtered", code="content_filter"), "content filter.*It was filtered"),
        (refuses("Too much", code="context_length_exceeded"), "too long"),
        (refuses("Too much", type="exceed_context_size_error"), "too long"),
        (refuses("Too much", 500, type="exceed_context_size_error"), "too long"),
        (refuses("… because max_tokens or model output limit was reached"), "cut off"),
        (says(None, refusal="I cannot."), "refuses it"),
        (says("Par", "content_filter"), "refuses it"),
    ],
)
def test_a_text_that_is_refused_counts_as_blank(serve, answer, why):
    server = serve(lambda request: answer if request["text"] == "bad" else "fine")
    with pytest.warns(UserWarning, match=why):
        assert outputs(Endpoint("m", server.url), ["bad", "a"]) == ["", "fine"]


def test_reasoning_is_left_out_and_cut_off_replies_are_told(serve):
    replies = {
        "a": "<think>Hm.\nNo.</think>\n Oslo",
        "b": "Hm.</think>Oslo",
        "c": says("Oslo", reasoning_content="Hm."),
        "d": says("<think>Hm", "length"),
    }
    model = Endpoint("m", serve(lambda request: replies[request["text"]]).url)
    with pytest.warns(UserWarning, match="25% of the outputs of prompt 1 were cut off"):
        assert outputs(model, list(replies), stop="line") == ["Oslo"] * 3 + [""]


def test_the_other_name_for_the_limit_is_tried_and_options_are_passed_on(serve):
    message = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    server = serve(lambda r: refuses(message) if "max_tokens" in r else "fine")
    model = Endpoint("m", server.url, max_tokens=9, options={"top_k": 3})
    assert outputs(model, ["a"]) == ["fine"]
    sent = server.requests[-1]
    assert (sent["max_completion_tokens"], sent["top_k"], "temperature" in sent) == (9, 3, False)


def test_plain_completions_get_the_filled_template(serve):
    server = serve(lambda request: ' Thou art." And')
    task = {"template": '{prompt} "{input}" "', "stop": "sentence"}
    assert outputs(Endpoint("m", server.url, chat=False), ["You are."], **task) == ["Thou art."]
    assert (server.requests[0]["path"], server.requests[0]["text"]) == (
        "/v1/completions",
        ' "You are." "',
    )


def test_replies_that_are_all_blank_stop_the_run_early(serve):
    server = serve(lambda request: says(None, "length"))
    with pytest.raises(RuntimeError, match=r"blank replies.*max_tokens"):
        learn(Endpoint("m", server.url), max_samples=12_000)
    assert len(server.requests) < 60


@pytest.mark.filterwarnings("ignore:Prompt . holds")
def test_examples_are_turns_and_the_export_sends_what_the_run_scored(serve, tmp_path):
    server = serve(imitate)
    model = Endpoint("m", server.url, temperature=0, system="Be brief.")
    result = learn(model, out=tmp_path / "run")
    sent = [request["messages"] for request in server.requests]
    assert len(sent) == len(set(map(str, sent))) == result.usage.loc["model", "requests"]

    prompt = load_run(tmp_path / "run").choose()
    [example] = prompt.examples
    row = result.checks[0].iloc[0]
    plan = ROWS[row["row"]]["plan"]
    messages = prompt.messages(row["input"], plan=plan)
    assert [tuple(message.values()) for message in messages] == [
        ("system", "Be brief.\n\nShout."),
        ("user", f"Plan: {example['plan']}\n{example['input']}"),
        ("assistant", example["input"].upper()),
        ("user", f"Plan: {plan}\n{row['input']}"),
    ]
    assert messages in sent
    assert json.loads(prompt.export(tmp_path / "p.json"))[:-1] == messages[:-1]
    assert "morl_lib" not in prompt.export(tmp_path / "p.py")
    generate = runpy.run_path(str(tmp_path / "p.py"))["generate"]
    assert generate(row["input"], plan=plan) == row["output"]
    assert server.requests[-1] in server.requests[:-1]
    assert compare([prompt, str(prompt)], ROWS, **TASK, model=model).scores["right"].tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_reply_is_paid_for_twice_after_a_failure(serve, tmp_path, temperature):
    def answer(request):
        with lock:
            if len(server.requests) in (7, 90):
                return refuses(f"Incorrect API key: {KEY}", 401)
            paid.append(1)
        return imitate(request)

    paid, lock = [], threading.Lock()
    server = serve(answer)
    address = server.url.replace("//", "//me:hunter2@")
    options = {"extra_headers": {"api-key": KEY}}
    model = Endpoint(
        "m", address, api_key=KEY, temperature=temperature, concurrency=1, options=options
    )
    for _ in range(2):
        with pytest.raises(ConnectionError, match="Incorrect API key: …"):
            learn(model, out=tmp_path)
    result = learn(model, out=tmp_path)
    assert len(paid) == result.usage.loc["model", "requests"] <= result.samples_used
    result.export(tmp_path / "prompt.py")
    saved = b"".join(file.read_bytes() for file in tmp_path.rglob("*.*")) + repr(model).encode()
    assert KEY.encode() not in saved
    assert b"hunter2" not in saved


@pytest.mark.parametrize("kind", ["compose", "search", "sql", "function"])
def test_max_cost_holds_and_the_run_ends_on_a_validated_result(serve, tiny, tmp_path, kind):
    def greedy_for_outputs(trials):
        trials.score(["a"], 2)
        trials.score(["b", "c"], 2000)
        return ["b"]

    learner = {
        "compose": Compose(),
        "search": Search(tokenizer=tiny("causal"), candidates=16, shortlist=None),
        "sql": SQL(policy=tiny("causal"), hidden_size=8, prompts=4, shortlist=None, replay=0),
        "function": greedy_for_outputs,
    }[kind]
    server = serve(imitate)
    model = Endpoint("m", server.url, price=PRICE, concurrency=16)
    options = {"learner": learner, "max_samples": 12_000, "out": tmp_path}
    result = learn(model, **options, max_cost=0.2)
    assert 150 < len(server.requests) <= 200
    assert result.usage["cost"].sum() == pytest.approx(len(server.requests) / 1000)
    assert result.best_prompt in set(result.front["prompt"])
    assert learn(model, **options, max_cost=0.2).seconds == result.seconds
    if kind == "compose":
        assert result.front["right"][0] == 1
        more = learn(model, **options, max_cost=0.3)
        # The learner's share is 240, and validation asks nothing again of the first finalists.
        assert 230 < len(server.requests) <= 300
        assert more.front["right"][0] == 1


def test_max_cost_needs_a_price(serve):
    with pytest.raises(ValueError, match="needs the price of m"):
        learn(Endpoint("m", serve(imitate).url), max_cost=1)


def test_a_judge_is_asked_each_text_once_and_an_unreadable_verdict_is_counted(serve):
    def answer(request):
        text = request["text"]
        if "rubric" not in text:
            return imitate(request)
        assert "response_format" not in request
        if "\nword3\n</input>" in text:
            return "Hard to say."
        return "Score: 8. Loud." if "just this form" in text else "Well…"

    server = serve(answer)
    model = Endpoint("m", server.url, price=PRICE, response_format={"type": "json_object"})
    goals = TASK["rewards"] | {"loud": rewards.judge(model, "Is it loud?")}
    with pytest.warns(UserWarning, match="verdicts were unreadable"):
        result = learn(model, rewards=goals, validation=ROWS[:4])
    scores = result.outputs.groupby(result.outputs["input"] == "word3")["loud"].unique()
    assert scores.map(list).to_dict() == {False: [0.8], True: [0]}
    judged = [request["text"] for request in server.requests if "rubric" in request["text"]]
    assert len(judged) == len(set(judged)) == result.usage.loc["judge", "requests"]


def test_a_params_file_names_an_endpoint_in_every_role(serve, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    server = serve(lambda r: "5/10" if "rubric" in r["text"] else "Try harder.")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    model = {"kind": "endpoint", "name": "m", "base_url": server.url, "api_key": KEY}
    task = {"data": "rows.json", "model": model, "template": TASK["template"], "instruction": "Go."}
    task["rewards"] = {
        "j": {"kind": "judge", "model": model, "rubric": "Good?"},
        "e": {"kind": "exact"},
    }
    profile = {"tasks": {"own": task}, "runs": [{"learner": "compose"}], "max_samples": 100}
    profile |= {"compose": {"rewriter": model}, "evaluation": {"fluency": {"name": tiny("causal")}}}
    (tmp_path / "own.yaml").write_text(json.dumps(profile))
    study = Study.open(tmp_path / "own.yaml", tmp_path / "out")
    assert set(study.train(study.grid()[0]).usage.index) == {"model", "judge", "rewriter"}
    evaluate(study)
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in file.read_bytes() for file in study.folder.rglob("*.*"))
    assert Study.evaluated(study.folder).evaluated_tasks() == ["own"]


def test_a_reply_that_ends_in_an_error_is_asked_for_again(serve):
    server = serve(lambda _: says("Par", "error") if len(server.requests) == 1 else "Paris")
    assert outputs(Endpoint("m", server.url), ["a"]) == ["Paris"]


def test_the_export_uses_the_runs_key_query_and_name_for_the_limit(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    monkeypatch.setenv("OTHER_KEY", KEY)
    message = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    server = serve(lambda r: refuses(message) if "max_tokens" in r else imitate(r))
    options = {"extra_query": {"api-version": "1"}}
    result = learn(Endpoint("m", server.url, api_key_env="OTHER_KEY", options=options))
    result.choose().export(tmp_path / "prompt.py")
    assert runpy.run_path(tmp_path / "prompt.py")["generate"]("new", plan="a") == "NEW"
    sent = {(request["key"], request["path"]) for request in server.requests}
    assert sent == {(f"Bearer {KEY}", "/v1/chat/completions?api-version=1")}


def test_a_dear_rewriter_leaves_money_for_validation(serve):
    model = Endpoint("m", serve(lambda _: "no").url, price=PRICE)
    rewriter = Endpoint("r", serve(lambda _: "Shout!").url, price=(150, 1500))
    result = learn(model, learner=Compose(rewriter=rewriter), max_cost=0.15)
    assert result.usage.loc["rewriter", "requests"] == 1
    assert result.usage["cost"].sum() <= 0.15
    assert result.checks[0]["row"].nunique() >= 8


def test_sql_leaves_its_starting_prompts_until_it_has_learned(serve, tiny):
    learner = SQL(policy=tiny("causal"), prompts=4, samples=2, shortlist=None, hidden_size=8)
    model = Endpoint("m", serve(imitate).url, price=PRICE)
    result = learn(model, learner=learner, max_cost=0.05, max_samples=4000)
    assert len(result.history.query("split == 'train'")) >= 4
    assert "Shout." in result.validated["prompt"].tolist()


def test_a_slightly_higher_cap_keeps_the_result(serve, tmp_path):
    model = Endpoint("m", serve(imitate).url, price=PRICE)
    first = learn(model, max_cost=0.1, max_samples=2000, out=tmp_path)
    with pytest.warns(UserWarning, match="too little"):
        again = learn(model, max_cost=0.105, max_samples=2000, out=tmp_path)
    assert again.validated.equals(first.validated)


@pytest.mark.filterwarnings("ignore:m refused a text")
def test_a_text_that_was_refused_is_asked_again_after_a_stop(serve, tmp_path):
    server = serve(lambda _: refuses("Too much", code="context_length_exceeded"))
    model = Endpoint("m", server.url, temperature=0)
    with pytest.raises(ConnectionError, match="Too much"):
        learn(model, out=tmp_path)
    server.answer = imitate
    assert "" not in learn(model, out=tmp_path).outputs["output"].tolist()


def test_a_judge_sees_the_templates_columns_and_none_of_the_tasks_settings(serve):
    server = serve(lambda _: "Score: 5")
    model = Endpoint("m", server.url, system="Only JSON.", options={"stop": ["\n"]})
    compare([""], ROWS[:1], **TASK | {"rewards": {"j": rewards.judge(model, "?")}}, model=model)
    asked, judged = server.requests
    assert (len(asked["messages"]), "stop" in asked) == (2, True)
    assert (len(judged["messages"]), "stop" in judged) == (1, False)
    assert "plan: a\nword0" in judged["text"]


def test_two_judges_in_one_reward_do_not_share_their_replies():
    def ask(texts, score):
        return [f"Score: {score}"] * len(texts)

    def panel(*row):
        kind, harsh = (rewards.judge(partial(ask, score=score), "?")(*row) for score in (10, 0))
        return [(one + other) / 2 for one, other in zip(kind, harsh, strict=True)]

    assert compare([""], ["a"], model=list, rewards={"r": panel}).scores["r"].item() == 0.5


@pytest.mark.filterwarnings("ignore:Prompt . holds")
def test_scored_prompts_keep_their_layout_and_a_reward_may_be_named_cost(serve):
    task = TASK | {"rewards": {"cost": rewards.exact()}, "model": Endpoint("m", serve(imitate).url)}
    result = optimize(ROWS, **task, instruction="Shout.", max_samples=200)
    assert result.front["cost"].max() == 1
    scores = compare([result.choose()], ROWS, **task).scores
    assert compare(scores["prompt"], ROWS, **task).scores["cost"].item() == 1


def test_a_column_of_the_template_whose_name_is_taken_is_refused():
    rows = [{"input": "a", "product": "b"}]
    with pytest.raises(ValueError, match="'product' is taken"):
        compare(
            [""], rows, model=list, rewards={"a": has("a")}, template="{prompt}{product}{input}"
        )
