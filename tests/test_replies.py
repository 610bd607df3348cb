"""An answer is scored and kept, a refused text scores 0, and a failure is neither."""

import runpy
import threading

import pytest
from servers import refuses, says
from test_endpoint import ROWS, TASK, imitate, learn, outputs

from morl_lib import Endpoint, compare, rewards
from morl_lib.optimizer.responses import wait_in

REFUSED = "m refused a text, which scores 0"


@pytest.mark.parametrize(
    "broken",
    [says(""), says(None), says("", "length"), refuses("No credit left"), refuses("moderation")],
)
def test_a_server_that_breaks_stops_the_run_which_goes_on_once_it_is_well(
    serve, tmp_path, broken, recwarn
):
    server = serve(lambda request: imitate(request) if len(server.requests) <= 30 else broken)
    model = Endpoint("m", server.url)
    with pytest.raises((RuntimeError, ConnectionError)):
        learn(model, out=tmp_path)
    assert len(server.requests) < 70
    server.answer = imitate
    result = learn(model, out=tmp_path)
    assert "" not in result.outputs["output"].tolist()
    assert result.front["right"][0] == 1


def test_a_blank_from_a_server_that_is_well_is_an_answer(serve):
    server = serve(lambda request: "" if request["text"] == "hush" else "fine")
    assert outputs(Endpoint("m", server.url), ["hush"] * 30) == [""] * 30
    assert sum(request["text"] == "hush" for request in server.requests) == 2 * 30


@pytest.mark.parametrize("broken", [says(""), refuses("Upstream error")])
def test_a_brief_outage_leaves_no_trace(serve, broken):
    server = serve(lambda _: broken if 10 < len(server.requests) <= 22 else "fine")
    assert set(outputs(Endpoint("m", server.url), [f"text {i}" for i in range(40)])) == {"fine"}


def test_the_blanks_that_a_base_model_samples_are_not_drawn_again(serve):
    server = serve(lambda request: " 4" if request["text"].endswith("3,") else "\n\n")
    assert outputs(Endpoint("m", server.url, chat=False), ["a", "b"]) == ["", ""]
    assert len(server.requests) == 3


def test_a_text_that_the_judges_server_refuses_scores_0(serve):
    server = serve(lambda r: refuses("content filter") if "rude" in r["text"] else "Score: 5")
    judge = {"j": rewards.judge(Endpoint("m", server.url), "?")}
    with pytest.warns(UserWarning, match=REFUSED):
        compared = compare(
            [""], [*(f"rude {i}" for i in range(5)), "kind"], model=list, rewards=judge
        )
    assert compared.outputs["j"].tolist() == [0] * 5 + [0.5]
    assert len(server.requests) == 6


def test_a_refused_text_scores_0_at_its_real_length(serve):
    server = serve(lambda r: refuses("It is too long") if len(r["text"]) > 99 else "fine")
    task = {"model": Endpoint("m", server.url), "rewards": {"any": lambda o, i, r: [1] * len(o)}}
    with pytest.warns(UserWarning, match=REFUSED):
        compared = compare(["word " * 280, "Go."], ["a", "b"], **task)
    assert compared.scores["any"].tolist() == [0, 1]
    assert compared.tokens[0] >= 280


@pytest.mark.parametrize("word", ["word ", "天气", '{"key":"value"},'])
def test_a_text_that_the_server_shortened_is_too_long(serve, word):
    status, body = says("fine")
    body["usage"]["prompt_tokens"] = 4096
    model = Endpoint("m", serve(lambda _: (status, body)).url)
    with pytest.warns(UserWarning, match="read only 4,096 tokens"):
        assert outputs(model, [word * 6000, word * 2000]) == ["", "fine"]


@pytest.mark.parametrize(
    ("reason", "room"),
    [
        (
            "This model's maximum context length is 2048 tokens. However, you requested {total} "
            "tokens (1100 in the messages, {limit} in the completion).",
            948,
        ),
        (
            "'max_tokens' or 'max_completion_tokens' is too large: {limit}. This model's maximum "
            "context length is 2048 tokens and your request has 1100 input tokens.",
            948,
        ),
        ("max_tokens is {limit}, which is more than this model allows.", 512),
    ],
)
def test_an_output_gets_the_room_that_the_context_leaves(serve, reason, room):
    def answer(request):
        limit = request["max_tokens"]
        return "fine" if limit <= 948 else refuses(reason.format(limit=limit, total=limit + 1100))

    server = serve(answer)
    assert outputs(Endpoint("m", server.url), ["a"]) == ["fine"]
    assert [request["max_tokens"] for request in server.requests] == [1024, room]


def test_the_export_finds_room_too(serve, tmp_path):
    def answer(request):
        limit = request["max_tokens"]
        return imitate(request) if limit < 300 else refuses(f"{limit} tokens do not fit.")

    learn(Endpoint("m", serve(answer).url)).choose().export(tmp_path / "prompt.py")
    assert runpy.run_path(tmp_path / "prompt.py")["generate"]("new", plan="a") == "NEW"


def test_a_reason_that_only_bounds_the_texts_length_takes_few_tries(serve):
    def answer(request):
        limit = request["max_tokens"]
        bound = f"You asked for {limit}, and the text has at least {2049 - limit}"
        return "fine" if limit <= 300 else refuses(f"The context length is 2048. {bound}.")

    server = serve(answer)
    assert outputs(Endpoint("m", server.url), ["a"]) == ["fine"]
    assert len(server.requests) <= 4


@pytest.mark.parametrize(
    "response",
    [
        (200, {"error": {"message": "Out of credit", "code": 402}}),
        (200, {"error": "Out of credit"}),
        (200, {"choices": [{"error": {"message": "Out of credit"}, "message": {"content": "P"}}]}),
        (402, [{"error": {"message": "Out of credit"}}]),
        (400, {"detail": "Out of credit"}),
    ],
)
def test_the_reason_is_read_from_any_body(serve, response):
    with pytest.raises(ConnectionError, match="Out of credit") as raised:
        outputs(Endpoint("m", serve(lambda _: response).url), ["a"])
    assert "base_url" not in str(raised.value)


@pytest.mark.parametrize(
    ("reason", "seconds"),
    [
        ("Please try again in 1m20.5s.", 80.5),
        ("Please try again in 600ms. Visit us", 0.6),
        ("Please retry after 40 seconds.", 40),
        ('{"retryDelay": "40s"}', 40),
        ("The limit is 40 requests. Try again later.", 0.001),
    ],
)
def test_the_wait_is_read_from_the_reason(reason, seconds):
    assert wait_in({"retry-after-ms": "1"}, reason) == pytest.approx(seconds)


def test_the_wait_that_a_server_names_is_kept(serve, monkeypatch):
    def wait(event, seconds=None):
        waits.append(seconds)
        return seconds == 40 or real_wait(event, seconds)

    waits, real_wait = [], threading.Event.wait
    server = serve(lambda _: "fine" if 40 in waits else refuses("Try again in 40s.", 429))
    monkeypatch.setattr(threading.Event, "wait", wait)
    assert outputs(Endpoint("m", server.url), ["a"]) == ["fine"]
    assert len(server.requests) == 2


def test_a_baseline_that_the_server_refuses_is_left_out(serve):
    def answer(request):
        has_word = "json" in str(request["messages"]).lower()
        return imitate(request) if has_word else refuses("'messages' must contain the word 'json'")

    model = Endpoint("m", serve(answer).url, response_format={"type": "json_object"})
    with pytest.warns(UserWarning, match=REFUSED):
        result = learn(model, instruction="Shout in JSON.")
    assert "" not in result.validated["prompt"].tolist()
    assert result.front["right"][0] == 1
    assert "JSON" in repr(result)


def test_without_a_system_role_the_instruction_opens_the_first_turn(serve, tmp_path):
    def answer(request):
        has_system = request["messages"][0]["role"] == "system"
        return refuses("System role not supported") if has_system else imitate(request)

    server = serve(answer)
    prompt = learn(Endpoint("m", server.url, system="Be brief.")).choose()
    assert sum(request["messages"][0]["role"] == "system" for request in server.requests) <= 8
    prompt.export(tmp_path / "prompt.py")
    assert runpy.run_path(tmp_path / "prompt.py")["generate"]("new", plan="a") == "NEW"
    assert server.requests[-1]["messages"][0]["content"].startswith("Be brief.\n\n")


def test_a_judge_takes_the_connection_and_none_of_the_tasks_shaping(serve):
    server = serve(lambda _: "Score: 5")
    shaping = {"guided_choice": ["yes"], "allowed_token_ids": [1], "provider": {"order": ["a"]}}
    options = {"extra_body": shaping, "logit_bias": {"1": 100}, "extra_headers": {"X-Tenant": "t"}}
    model = Endpoint("m", server.url, options=options)
    compare([""], ROWS[:1], **TASK | {"rewards": {"j": rewards.judge(model, "?")}}, model=model)
    asked, judged = server.requests
    assert set(asked) - set(judged) == {"guided_choice", "allowed_token_ids", "logit_bias"}
    assert judged["headers"] == {"x-tenant": "t"}


@pytest.mark.filterwarnings(f"ignore:{REFUSED}")
def test_a_refused_text_is_not_mistaken_for_an_edited_reward(serve, tmp_path):
    def half(outputs, inputs, references):
        return [0.5] * len(outputs)

    server = serve(lambda r: refuses("It is too long") if "word1" in r["text"] else imitate(r))
    options = {"rewards": TASK["rewards"] | {"half": half}, "out": tmp_path}
    first = learn(Endpoint("m", server.url), **options)
    assert set(first.outputs["half"]) == {0, 0.5}
    assert not (tmp_path / "rescoring.json").exists()
    assert learn(Endpoint("m", server.url), **options).seconds == first.seconds
