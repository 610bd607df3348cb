"""One request to a server: each attempt is counted in the ledger, and held to its limits."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import httpx2

from morl_lib.engine.text import system_in_first_turn, without_trailing_spaces
from morl_lib.optimizer import responses
from morl_lib.optimizer.responses import Fault
from morl_lib.runs.layout import rough_tokens
from morl_lib.runs.ledger import Ledger, OutOfMoney, cost_of, usage_of
from morl_lib.runs.models import Reply, Request

if TYPE_CHECKING:
    from morl_lib.optimizer.endpoint import Endpoint

FIRST_WAIT = 0.5  # seconds before a retry, unless the server names a wait. It doubles each time
LONGEST_OWN_WAIT = 8
LONGEST_WAIT = 600  # a server that asks for more has failed
OTHER_LIMIT_NAME = "max_completion_tokens"  # what reasoning models call `max_tokens`
JITTER = random.Random()  # apart from the generator that a user may have seeded


class Stopped(Exception):
    """Another request has failed, or the user has interrupted."""


class Outcome(NamedTuple):
    reply: Reply
    cost: float = 0
    reason: str = ""
    """Why the server refused the text, if it did."""
    blames_text: bool = False
    """Whether that reason says that the text is at fault, and not a setting or the server."""


class Connection:
    """A model on its server. `asker` is its role, and its key in the ledger."""

    def __init__(self, model: "Endpoint", ledger: Ledger, asker: tuple[str, str]) -> None:
        self.model = model
        self.ledger = ledger
        self.asker = asker
        self.stopped = threading.Event()
        self.in_flight = 0
        self.landed = threading.Condition()
        # What the server's errors have shown about it.
        self.limit_name = OTHER_LIMIT_NAME if OTHER_LIMIT_NAME in model.body() else "max_tokens"
        self.has_system_role: bool | None = None

    def ask(self, request: Request) -> Outcome:
        """Send a request, in a form that the server takes. It raises if the server fails."""
        model = self.model
        messages = request.messages(model.system)
        first_limit = model.body().get(OTHER_LIMIT_NAME) or model.limit(request.input)
        limit = first_limit
        limit_name = self.limit_name
        has_system = messages[0]["role"] == "system"
        moves_system = has_system and self.has_system_role is False
        retries = 0
        while True:
            shown = system_in_first_turn(messages) if moves_system else messages
            result = self.attempt(shown, limit_name, limit)
            if isinstance(result, Outcome):
                if has_system:
                    self.has_system_role = not moves_system
                return result

            may_move_system = has_system and not (moves_system or self.has_system_role)
            smaller_limit = result.smaller_limit(limit, is_first=limit == first_limit)
            blame = result.blame()
            if limit_name != OTHER_LIMIT_NAME and result.renames_limit():
                self.limit_name = limit_name = OTHER_LIMIT_NAME
            elif may_move_system and result.objects_to_a_role():
                moves_system = True
            elif smaller_limit:
                limit = smaller_limit
            elif result.status in responses.BAD_REQUEST or blame:
                refused = Reply("", rough_tokens(text_of(messages)), refused=True)
                reason = f"{blame} The server says: {result.reason}".strip()
                return Outcome(refused, 0, reason, blames_text=bool(blame))
            elif result.may_pass() and retries < model.retries:
                self.wait(result, retries)
                retries += 1
            else:
                raise model.failure(result.reason, result.status)

    def wait(self, fault: Fault, retries: int) -> None:
        if (fault.wait or 0) > LONGEST_WAIT:
            raise self.model.failure(fault.reason, fault.status)
        # Random, so that the requests that failed together do not return together.
        own = min(FIRST_WAIT * 2**retries, LONGEST_OWN_WAIT) * JITTER.uniform(0.75, 1)
        self.stopped.wait(own if fault.wait is None else fault.wait)

    def attempt(
        self, messages: list[dict[str, str]], limit_name: str, limit: int
    ) -> Outcome | Fault:
        """Send once. The ledger counts the request before it leaves, in case of a kill."""
        model = self.model
        sent = text_of(messages)
        body = {"model": model.name, **model.body(), limit_name: limit}
        if model.chat:
            body["messages"] = messages
        else:
            body["prompt"] = without_trailing_spaces(messages[-1]["content"])
        length = rough_tokens(sent)
        with self.within_limits(length, limit) as stake:
            result = self.post(body, sent)
            if isinstance(result, Fault) and result.ran_out_of_tokens():
                result = Reply("", length, limit, cut_off=True)
            if isinstance(result, Fault):
                if result.timed_out():  # as the longest replies are the likeliest to do
                    counted = stake * self.ledger.dearest[self.asker]
                    self.write(usage={"cost": max(self.worst(length, limit) - counted, 0)})
                elif not result.may_be_billed():
                    self.write(unanswered=-stake)
                return result
            usage = usage_of([result], model.price)
            self.write(unanswered=-stake, usage=usage)

        if responses.was_shortened(result, sent):
            reason = f"It is too long: the server read only {result.input_tokens:,} tokens of it."
        elif result.refused:
            reason = "The model or its content filter refuses it."
        else:
            return Outcome(result, usage["cost"])
        length = max(result.input_tokens, length)
        return Outcome(Reply("", length, refused=True), usage["cost"], reason, blames_text=True)

    def post(self, body: dict[str, Any], sent: str) -> Reply | Fault:
        model = self.model
        try:
            response = client(model.base_url).post(
                model.url(), json=body, headers=model.headers(), timeout=model.timeout
            )
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            return Fault(responses.NOT_CONNECTED, f"There is no connection: {error}")
        except httpx2.LocalProtocolError:
            raise model.failure(
                "The key or a header has a character that is not allowed."
            ) from None
        except httpx2.TimeoutException:
            return Fault(
                responses.TIMED_OUT, f"There was no response in {model.timeout:g} seconds."
            )
        except httpx2.RequestError as error:
            return Fault(responses.NO_RESPONSE, f"There was no response: {error}")
        if response.is_redirect:  # following it could take the key to another server
            return Fault(response.status_code, "It redirects. Give the new address as `base_url`.")
        return responses.read(response.status_code, response.headers, response.text, sent)

    @contextmanager
    def within_limits(self, length: int, limit: int) -> Iterator[float]:
        """Wait until a request fits the ledger's limits, or raise `OutOfMoney`.

        The request is entered as unanswered. This yields its likely cost, as a multiple of the
        dearest request so far, for the caller to take back once the true cost is known.
        """
        ledger = self.ledger
        worst = self.worst(length, limit)

        def fits_at_its_worst() -> bool:
            return (self.in_flight + 1) * self.worst(length, limit) <= ledger.left()

        with self.landed:
            self.landed.wait_for(lambda: not (worst and self.in_flight) or fits_at_its_worst())
            if self.stopped.is_set():
                raise Stopped
            dearest = ledger.dearest[self.asker]
            longer_by = max(length - ledger.longest[self.asker], 0)
            likely = dearest + cost_of(longer_by, 0, self.model.price)
            if worst and likely > ledger.left():
                raise OutOfMoney
            stake = likely / dearest if dearest else 1
            self.write(unanswered=stake)
            self.in_flight += 1
        try:
            yield stake
        finally:
            with self.landed:
                self.in_flight -= 1
                self.landed.notify_all()

    def worst(self, length: int, limit: int) -> float:
        """The most that a request may cost, for its input tokens and its limit on output."""
        length = max(length, self.ledger.longest[self.asker])  # a server counts more than we can
        return max(cost_of(length, limit, self.model.price), self.ledger.dearest[self.asker])

    def write(self, **entry: Any) -> None:
        role, name = self.asker
        self.ledger.write({"role": role, "model": name, **entry})


@cache
def client(base_url: str | None) -> httpx2.Client:
    """A client for each address, so that no two servers share cookies."""
    return httpx2.Client(limits=httpx2.Limits(max_connections=None))


def text_of(messages: list[dict[str, str]]) -> str:
    return " ".join(message["content"] for message in messages)
