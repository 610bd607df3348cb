"""Whatever a server may bill is counted, and no reply is paid for twice."""

import signal
import threading
import time
from collections import Counter

import pytest
from servers import refuses, says
from test_endpoint import PRICE, ROWS, TASK, imitate, learn

from morl_lib import Endpoint, compare


class Kill(BaseException):
    """Ends a run with no chance to save."""


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000])
def test_a_kill_changes_nothing_that_the_learner_decides(
    serve, tmp_path, monkeypatch, checkpoint_seconds
):
    def kill_after(replies):
        def callback(history):
            if len(server.requests) >= replies:
                raise Kill

        return callback

    server = serve(imitate)
    model = Endpoint("m", server.url, price=PRICE)
    options = {"max_cost": 0.3, "max_samples": 12_000, "checkpoint_seconds": checkpoint_seconds}
    alone = learn(model, **options)
    paid = len(server.requests)
    server.requests.clear()
    for replies in (40, 90, 200):
        with pytest.raises(Kill):
            learn(model, **options, out=tmp_path, callback=kill_after(replies))
    resumed = learn(model, **options, out=tmp_path)
    assert resumed.outputs["prompt"].tolist() == alone.outputs["prompt"].tolist()
    assert resumed.front["right"][0] == 1
    assert len(server.requests) == paid


def test_reasoning_that_only_the_total_shows_is_counted(serve):
    def answer(request):
        status, body = says(imitate(request))
        body["usage"]["total_tokens"] = 610
        return status, body

    server = serve(answer)
    result = learn(Endpoint("m", server.url, price=(1, 4)), max_cost=0.1, max_samples=12_000)
    billed = len(server.requests) * (100 * 1 + 510 * 4) / 1e6
    assert 0.07 < billed <= 0.1
    assert result.usage["cost"].sum() == pytest.approx(billed)


@pytest.mark.parametrize("fault", ["time-out", "server error", "no reply"])
def test_an_attempt_that_got_no_answer_is_counted(serve, fault):
    def answer(request):
        if next(numbers) % 3:
            return imitate(request)
        time.sleep(0.3 if fault == "time-out" else 0)
        return refuses("Oops", 500) if fault == "server error" else (200, {})

    numbers = iter(range(1000))
    server = serve(answer)
    model = Endpoint("m", server.url, price=PRICE, timeout=0.2, max_tokens=10, retries=12)
    result = learn(model, max_cost=0.05)
    assert len(server.requests) <= 50
    assert result.usage["cost"].sum() >= len(server.requests) / 1000 - 1e-9
    assert len(result.validated)


def test_a_rate_limit_costs_nothing(serve):
    tries = Counter()

    def answer(request):
        tries[request["text"]] += 1
        return "a" if tries[request["text"]] > 2 else refuses("Slow down", 429)

    model = Endpoint("m", serve(answer).url, price=PRICE)
    assert compare([""], ROWS, **TASK, model=model).usage["cost"].sum() == pytest.approx(0.04)


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_comparison_that_failed_pays_for_no_reply_again(serve, tmp_path, has_folder):
    server = serve(lambda _: "a" if len(server.requests) != 36 else refuses("No quota", 429))
    model = Endpoint("m", server.url, price=PRICE, retries=0, concurrency=1)
    task = TASK | {"model": model, "out": tmp_path if has_folder else None}
    with pytest.raises(ConnectionError, match="No quota"):
        compare([""], ROWS, **task)
    assert len(compare([""], ROWS, **task).outputs) == 40
    assert len(server.requests) == 41
    compare([""], ROWS, **task)
    assert len(server.requests) == (41 if has_folder else 81)


def test_a_comparison_keeps_to_its_cap(serve, tmp_path):
    server = serve(imitate)
    task = TASK | {"model": Endpoint("m", server.url, price=PRICE), "out": tmp_path}
    for _ in range(2):
        with pytest.raises(ValueError, match=r"max_cost=0\.03 does not pay"):
            compare([""], ROWS, **task, max_cost=0.03)
    assert len(server.requests) == 30
    assert compare([""], ROWS, **task, max_cost=0.04).usage["cost"].sum() == pytest.approx(0.04)
    assert len(server.requests) == 40


def test_a_comparisons_folder_keeps_no_reply_of_a_function(tmp_path):
    for word in ("old", "new"):

        def model(texts, word=word):
            return [word] * len(texts)

        model.greedy = True
        assert set(compare([""], ROWS, **TASK, model=model, out=tmp_path).outputs["output"]) == {
            word
        }


def test_no_request_is_sent_after_an_interrupt(serve):
    def hang(request):
        if len(server.requests) == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(2)
        return "late"

    server = serve(hang)
    # A shell that runs the tests in the background has them ignore the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        compare([""], ROWS, **TASK, model=Endpoint("m", server.url, timeout=1, concurrency=4))
    signal.signal(signal.SIGINT, before)
    assert len(server.requests) == 4


def test_a_first_cap_counts_what_was_spent_before_there_was_a_price(serve, tmp_path):
    def stop(history):
        if len(server.requests) >= 40:
            raise KeyboardInterrupt

    server = serve(imitate)
    options = {"max_samples": 12_000, "out": tmp_path}
    with pytest.warns(UserWarning, match="Interrupted"):
        learn(Endpoint("m", server.url), **options, callback=stop)
    result = learn(Endpoint("m", server.url, price=PRICE), **options, max_cost=0.2)
    assert 150 < len(server.requests) <= 200
    assert result.usage["cost"].sum() == pytest.approx(len(server.requests) / 1000)


def test_more_money_leaves_a_run_alone_that_was_not_short_of_it(serve, tmp_path):
    server = serve(imitate)
    model = Endpoint("m", server.url, price=PRICE)
    first = learn(model, max_cost=1, out=tmp_path)
    server.requests.clear()
    assert learn(model, max_cost=2, out=tmp_path).seconds == first.seconds
    assert not server.requests


@pytest.mark.parametrize("every", [1, 10])
def test_a_time_out_may_be_billed_for_the_longest_reply(serve, every):
    def answer(request):
        is_endless = len(server.requests) % every == 0
        bills.append(100 + 10 * (request["max_tokens"] if is_endless else 10))
        time.sleep(0.3 * is_endless)
        return "a"

    bills = []
    server = serve(answer)
    model = Endpoint("m", server.url, price=(1, 10), timeout=0.2, concurrency=1)
    with pytest.raises(ValueError, match="does not pay"):
        compare(list("abcdefgh"), ROWS, **TASK, model=model, max_cost=0.031)
    assert sum(bills) / 1e6 < 0.031 + 0.0104  # the last request was dearer than any answer
