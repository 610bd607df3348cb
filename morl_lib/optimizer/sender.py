"""Sends a batch of requests, and keeps only the replies that are not a failure of the server.

A blank may be the model's answer, or come from a server that has broken. Likewise an error that
names no cause may be due to one text, or to the server. So such a reply is *held* until the server
answers a later request. If there is none, a *probe* is sent: a request that it should answer.
The server may have been down only briefly, so the held request is then asked once more.
"""

import threading
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

from morl_lib.engine.text import tidy_output
from morl_lib.optimizer.connection import Connection, Outcome, Stopped
from morl_lib.runs.models import Request

MOST_HELD = 16  # replies, after which a probe is sent at once
PROBES = 3  # tries, since a model that samples may write a blank by chance
TRUSTED_REFUSALS = 8  # in a row. Further ones are held, even if they blame the text
MOST_BLANKS = 40  # in a row, cut off or before any answer: then the settings must be at fault
CHAT_PROBE = Request("Reply with the JSON object {}.")  # a JSON mode may need the word "JSON"
PLAIN_PROBE = Request("1, 2, 3,")  # which a model with no chat training continues


class Sender:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.held: dict[str, Outcome] = {}  # by their keys in the ledger
        self.to_repeat: set[str] = set()  # keys that were held, and will be asked once more
        self.is_repeating = False
        self.answered: deque[Request] = deque(maxlen=PROBES - 1)  # the latest
        self.unanswered_in_a_row = 0
        self.blanks_in_a_row = 0  # those that count toward `MOST_BLANKS`
        self.lock = threading.RLock()

    def ask_all(self, requests: dict[str, Request]) -> None:
        """Put each request's reply in the ledger, by its key."""
        self.to_repeat = set()
        self.is_repeating = False
        self.send(requests)
        if self.to_repeat:
            self.is_repeating = True
            self.send({key: requests[key] for key in self.to_repeat})

    def send(self, requests: dict[str, Request]) -> None:
        """After a failure or an interrupt it sends nothing more, and waits for those in flight."""
        stopped = self.connection.stopped
        stopped.clear()
        self.held = {}

        def ask_or_stop(key: str) -> None:
            try:
                with suppress(Stopped):
                    self.ask(key, requests[key])
            except BaseException:
                stopped.set()
                raise

        with ThreadPoolExecutor(self.connection.model.concurrency) as pool:
            try:
                for future in as_completed([pool.submit(ask_or_stop, key) for key in requests]):
                    future.result()
            except BaseException:
                stopped.set()
                raise
        if self.held:
            self.probe()

    def ask(self, key: str, request: Request) -> None:
        with self.lock:  # which also waits for a probe
            held_before = list(self.held)
        outcome = self.connection.ask(request)
        with self.lock:
            if is_answer(outcome):
                self.answered.append(request)
                self.unanswered_in_a_row = self.blanks_in_a_row = 0
                self.keep(key, outcome)
                self.release(held_before)
                return
            self.unanswered_in_a_row += 1
            if not self.is_repeating:
                self.blanks_in_a_row += outcome.reply.cut_off or not self.answered
            if self.blanks_in_a_row >= MOST_BLANKS:
                self.blanks_in_a_row = 0
                raise self.failure(outcome)
            if outcome.blames_text and self.unanswered_in_a_row <= TRUSTED_REFUSALS:
                self.keep(key, outcome)
            else:
                self.held[key] = outcome
            if len(self.held) >= MOST_HELD:
                self.probe()

    def probe(self) -> None:
        """Release the held replies if the server still answers, and otherwise raise."""
        known = [
            *reversed(self.answered),
            CHAT_PROBE if self.connection.model.chat else PLAIN_PROBE,
        ]
        for number in range(PROBES):
            outcome = self.connection.ask(known[number % len(known)])
            if is_answer(outcome):
                self.release(list(self.held))
                return
        self.connection.stopped.set()
        raise self.failure(outcome)

    def release(self, keys: list[str]) -> None:
        for key in self.held.keys() & keys:
            outcome = self.held.pop(key)
            if self.is_repeating or self.is_ordinary(outcome):
                self.keep(key, outcome)
            else:
                self.to_repeat.add(key)

    def is_ordinary(self, outcome: Outcome) -> bool:
        """Whether a working model often gives such a blank. Asking again would favour it."""
        model = self.connection.model
        samples_plain_text = not (model.chat or model.is_greedy())
        return not outcome.reply.refused and (outcome.reply.cut_off or samples_plain_text)

    def keep(self, key: str, outcome: Outcome) -> None:
        self.connection.write(replies={key: outcome.reply}, cost=outcome.cost)
        if outcome.reply.refused:
            model = self.connection.model
            reason = model.without_secrets(outcome.reason)
            warnings.warn(f"{model.name} refused a text, which scores 0. {reason}", stacklevel=1)

    def failure(self, last: Outcome) -> Exception:
        model = self.connection.model
        if last.reply.refused:
            return model.failure(last.reason)
        cause = "The server may have broken. None of those since its last answer is kept."
        if last.reply.cut_off:
            cause = "A reasoning model may use up `max_tokens` before it answers: raise that."
        return RuntimeError(f"{model.name} gives only blank replies. {cause}")


def is_answer(outcome: Outcome) -> bool:
    return bool(tidy_output(outcome.reply.output))
