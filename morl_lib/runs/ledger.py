"""Every request to a model goes through the ledger, which counts its cost and keeps its reply.

So a greedy model is asked each text once, and a reply that was paid for outlasts a failure.

The ledger has two totals. `spent()` is all that a server may bill, and is held to the cap. `used`
is only the cost of the replies that the run has read so far. Learners plan by `used`, since a kill
or a time-out does not change it.
"""

import json
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from morl_lib.engine.stops import Stop
from morl_lib.runs.identity.describe import CODE
from morl_lib.runs.models import FunctionModel, Model, Reply, Request
from morl_lib.runs.saving.storage import digest, naming_a_full_disk

Price = tuple[float, float] | None  # dollars for a million input tokens, and for a million output

USAGE = ["requests", "input_tokens", "output_tokens", "cost"]
TRAINING_MONEY = 0.8  # the share of `max_cost` that a learner plans to spend before validation
MOST_TRAINING_MONEY = 0.9  # the share that it may reach, with requests that were never answered
DIGITS = 12  # dollars are rounded, so that a total does not depend on the order of replies


class OutOfMoney(Exception):
    """The next request might pass `max_cost`."""


class CapReached(ValueError):
    """A comparison, an evaluation or other such work needs more than its `max_cost`."""


class Ledger:
    """With a `path`, it adds a line of JSON there for each event, and starts from those lines."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.limit = math.inf  # of `used`
        self.cap = math.inf  # of `spent()`
        self.used = 0.0
        self.settled = 0.0  # the dollars that went into work that is finished
        self.judges: dict[int, tuple[Any, str]] = {}  # by id: a function, and its first key
        self.replies: dict[str, Reply] = {}
        self.asked: set[str] = set()  # the keys of this object's requests to servers
        self.local: set[str] = set()  # the keys of the replies that no server gave
        self.costs: dict[str, float] = {}  # of each paid reply, in the order in which they came
        self.prepaid: set[str] = set()  # replies that a resumed run has yet to read again
        self.answered: dict[str, Counter[str]] = defaultdict(Counter)  # usage, by role
        # These four are by a role and the key of its model.
        self.unanswered: dict[tuple[str, str], float] = defaultdict(float)  # yet maybe billed
        self.dearest: dict[tuple[str, str], float] = defaultdict(float)  # of one request
        self.longest: dict[tuple[str, str], int] = defaultdict(int)  # input tokens of one request
        self.senders: dict[tuple[str, str], Any] = {}  # each remembers how its server has behaved
        self.lock = threading.RLock()
        for line in path.read_bytes().splitlines() if path and path.exists() else []:
            with suppress(ValueError):  # a kill may have cut it short
                self.apply(json.loads(line))
        # A free refusal is asked for again, since the server may have been fixed.
        self.replies = {k: r for k, r in self.replies.items() if k in self.costs or not r.refused}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    @contextmanager
    def limited(self, dollars: float | None, cap: float | None = None) -> Iterator[None]:
        """Hold `used` to `dollars`, and `spent()` to `cap`, which by default is the same."""
        before = self.limit, self.cap
        self.limit = math.inf if dollars is None else dollars
        self.cap = cap or self.limit
        try:
            yield
        finally:
            self.limit, self.cap = before

    @contextmanager
    def paying(self, max_cost: float | None, work: str) -> Iterator[None]:
        """Be active for some work other than a run. All attempts at it share one `max_cost`.

        Once it is finished, the next work has a new cap, and pays for no kept reply again.
        """
        self.forget_functions()
        try:
            with self.active(), self.limited(max_cost and self.settled + max_cost):
                yield
        except OutOfMoney:
            raise CapReached(
                f"max_cost={max_cost:g} does not pay for all of {work}. Raise it, and run this "
                "again: the replies so far are kept, so none is paid for twice."
            ) from None
        self.write({"settled": self.spent()})

    @property
    def usage(self) -> dict[str, Counter[str]]:
        """By role. A request that got no answer is taken to cost as much as the dearest one."""
        with self.lock:
            usage = defaultdict(Counter, {r: c.copy() for r, c in self.answered.items()})
            for asker, count in self.unanswered.items():
                if count * self.dearest[asker]:
                    usage[asker[0]].update({"cost": count * self.dearest[asker]})
        return usage

    def spent(self) -> float:
        return round(sum(usage["cost"] for usage in self.usage.values()), DIGITS)

    def left(self) -> float:
        """The dollars until either total reaches its limit."""
        return round(min(self.limit - self.used, self.cap - self.spent()), DIGITS)

    def position(self) -> dict[str, Any]:
        """Which paid replies have been read, for a checkpoint."""
        return {"replies": len(self.costs), "prepaid": sorted(self.prepaid)}

    def rewind(self, replies: int, prepaid: Iterable[str] = ()) -> None:
        """Go back to a `position`. Later replies are kept, and join `used` when they are read."""
        self.prepaid = {*prepaid, *list(self.costs)[replies:]}
        read = (cost for key, cost in self.costs.items() if key not in self.prepaid)
        self.used = round(sum(read), DIGITS)

    def ask(
        self, role: str, model: Model, requests: list[Request], stop: Stop | None = None
    ) -> list[Reply]:
        """A reply to each request. `role` is "model", "judge" or "rewriter"."""
        is_repeatable = model.is_greedy() or role == "judge"
        if not (is_repeatable or model.is_hosted()):
            replies = model.answer(requests, stop)
            self.write({"role": role, "usage": usage_of(replies)})
            return replies
        name = self.name_of(role, model)
        words = {text: digest(text) for text in {request.words for request in requests}}
        keys = [
            digest(name, r._replace(seed=0 if is_repeatable else r.seed, words=words[r.words]))
            for r in requests
        ]
        if model.is_hosted():
            self.asked.update(keys)
        for key in self.prepaid.intersection(keys):
            self.prepaid.remove(key)
            self.used = round(self.used + self.costs[key], DIGITS)
        new = {key: r for key, r in zip(keys, requests, strict=True) if key not in self.replies}
        if new and model.is_hosted():
            if (role, name) not in self.senders:
                self.senders[role, name] = model.sender(self, (role, name))
            self.senders[role, name].ask_all(new)
        elif new:
            replies = model.answer(list(new.values()), stop)
            kept = dict(zip(new, replies, strict=True))
            self.write(
                {"role": role, "usage": usage_of(replies), "replies": kept, "function": True}
            )
        return [self.replies[key] for key in keys]

    def name_of(self, role: str, model: Model) -> str:
        """A key for the model that is asked. Only their code may tell two judges apart."""
        if role == "judge" and isinstance(model, FunctionModel):
            function = model.function
            if id(function) not in self.judges:
                self.judges[id(function)] = function, digest(role, model.describe())
            return self.judges[id(function)][1]
        ignored = (CODE, "api_key_env", "unsaved")
        return digest(role, {key: v for key, v in model.describe().items() if key not in ignored})

    def count(self, role: str, what: str, number: int) -> None:
        self.write({"role": role, "usage": {what: number}})

    def price_earlier(self, role: str, price: Price) -> None:
        """Give a cost to a role's tokens so far, if they were counted when it had no price."""
        usage = self.answered.get(role, Counter())
        cost = cost_of(usage["input_tokens"], usage["output_tokens"], price)
        if cost and not usage["cost"]:
            self.write({"role": role, "usage": {"cost": cost}, "earlier": True})

    def forget_functions(self) -> None:
        """Drop the replies of functions and local models, which the user may have changed."""
        self.write({"forget": True})

    def write(self, entry: dict[str, Any]) -> None:
        with self.lock:
            self.apply(entry)
            if self.path:
                with naming_a_full_disk(self.path):
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    with self.path.open("a", encoding="utf-8") as file:
                        file.write("\n" + json.dumps(entry))

    def apply(self, entry: dict[str, Any]) -> None:
        """Count an entry's `usage` and `unanswered` requests, and keep its `replies`."""
        if entry.get("forget"):
            self.replies = {k: r for k, r in self.replies.items() if k not in self.local}
        self.settled = entry.get("settled", self.settled)
        if "role" not in entry:
            return
        usage = entry.get("usage", {})
        asker = entry["role"], entry.get("model", "")
        if usage:
            self.answered[entry["role"]].update(usage)
        self.unanswered[asker] += entry.get("unanswered", 0)
        if usage.get("requests"):
            self.dearest[asker] = max(self.dearest[asker], usage["cost"])
            self.longest[asker] = max(self.longest[asker], usage["input_tokens"])
        cost = entry.get("cost", usage.get("cost"))
        for key, reply in entry.get("replies", {}).items():
            self.replies[key] = Reply(*reply)
            if entry.get("function"):
                self.local.add(key)
        paid_for = [entry["role"]] if entry.get("earlier") else entry.get("replies", {})
        for key in paid_for if cost else []:
            self.costs[key] = cost
            self.used = round(self.used + cost, DIGITS)


def usage_of(replies: list[Reply], price: Price = None) -> dict[str, float]:
    read = sum(reply.input_tokens for reply in replies)
    written = sum(reply.output_tokens for reply in replies)
    cost = cost_of(read, written, price)
    return dict(zip(USAGE, [len(replies), read, written, cost], strict=True))


def cost_of(input_tokens: int, output_tokens: int, price: Price) -> float:
    per_input, per_output = price or (0, 0)
    return (input_tokens * per_input + output_tokens * per_output) / 1e6


def check_prices(endpoints: list[Any]) -> None:
    if not endpoints:
        raise ValueError("`max_cost` counts what an Endpoint costs, and this run has none.")
    for model in endpoints:
        if model.price is None:
            raise ValueError(
                f"`max_cost` needs the price of {model.name}, as in Endpoint(…, price=(1, 4)): "
                "dollars for a million input tokens, and for a million output tokens."
            )


ACTIVE: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def current() -> Ledger:
    """The ledger of the run or comparison that is under way, or else a new one."""
    return ACTIVE.get() or Ledger()
