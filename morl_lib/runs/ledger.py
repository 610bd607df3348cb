"""Every request to a model goes through the ledger, which counts its cost and keeps its reply.

So a greedy model is asked each text once, and a reply that was paid for outlasts a failure.
"""

import json
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from morl_lib.engine.stops import Stop
from morl_lib.engine.text import tidy_output
from morl_lib.runs.identity.describe import CODE
from morl_lib.runs.models import FunctionModel, Model, Reply, Request
from morl_lib.runs.saving.storage import digest, naming_a_full_disk

USAGE = ["requests", "input_tokens", "output_tokens", "cost"]
TRAINING_MONEY = 0.8  # the share of `max_cost` that a learner may spend before validation
MOST_BLANKS = 40  # from a server in a row, after which its settings must be at fault


class OutOfMoney(Exception):
    """The next request might pass `max_cost`."""


class Ledger:
    """With a `path`, it adds a line of JSON there for each answer, and starts from those lines."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.limit = math.inf  # the dollars beyond which no more is sent
        self.judges: dict[int, tuple[Any, str]] = {}  # by id: a function, and its first key
        self.usage: dict[str, Counter[str]] = defaultdict(Counter)
        self.replies: dict[str, Reply] = {}
        self.from_functions: set[str] = set()
        self.in_flight = 0
        self.highest_cost: dict[str, float] = defaultdict(float)  # of one request, by role
        self.blanks: deque[bool] = deque(maxlen=MOST_BLANKS)
        self.has_answered = False
        self.changed = threading.Condition()
        for line in path.read_bytes().splitlines() if path and path.exists() else []:
            with suppress(ValueError):  # a kill may have cut it short
                self.apply(json.loads(line))
        # A refusal was free, and the server may have been fixed since.
        self.replies = {key: reply for key, reply in self.replies.items() if not reply.refused}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    @contextmanager
    def limited(self, dollars: float | None) -> Iterator[None]:
        before = self.limit
        self.limit = math.inf if dollars is None else dollars
        try:
            yield
        finally:
            self.limit = before

    def spent(self) -> float:
        return sum(usage["cost"] for usage in self.usage.values())

    def ask(
        self, role: str, model: Model, requests: list[Request], stop: Stop | None = None
    ) -> list[Reply]:
        """A reply to each request. `role` is "model", "judge" or "rewriter"."""
        is_repeatable = model.is_greedy() or role == "judge"
        if not (is_repeatable or model.is_hosted()):
            replies = model.answer(requests, stop)
            self.record(role, model, replies, [])
            return replies
        asker = self.name_of(role, model)
        words = {text: digest(text) for text in {request.words for request in requests}}
        keys = [
            digest(asker, r._replace(seed=0 if is_repeatable else r.seed, words=words[r.words]))
            for r in requests
        ]
        new = {key: r for key, r in zip(keys, requests, strict=True) if key not in self.replies}
        if model.is_hosted():
            self.ask_server(role, model, new)
        elif new:
            self.record(role, model, model.answer(list(new.values()), stop), list(new))
        return [self.replies[key] for key in keys]

    def name_of(self, role: str, model: Model) -> str:
        """A key for the model that is asked. Only their code may tell two judges apart."""
        if role == "judge" and isinstance(model, FunctionModel):
            function = model.function
            if id(function) not in self.judges:
                self.judges[id(function)] = function, digest(role, model.describe())
            return self.judges[id(function)][1]
        ignored = (CODE, "api_key_env")
        return digest(role, {key: v for key, v in model.describe().items() if key not in ignored})

    def ask_server(self, role: str, model: Any, requests: dict[str, Request]) -> None:
        """Send requests in parallel. After a failure it only waits for those in flight."""
        failed = threading.Event()

        def ask_one(key: str) -> None:
            try:
                with self.within_limit(role, model):
                    if not failed.is_set():
                        [reply] = model.answer([requests[key]], None)
                        self.record(role, model, [reply], [key])
                        self.check_blanks(model, reply)
            except BaseException:
                failed.set()
                raise

        model.load()
        with ThreadPoolExecutor(model.concurrency) as pool:
            try:
                for future in as_completed([pool.submit(ask_one, key) for key in requests]):
                    future.result()
            finally:
                failed.set()

    @contextmanager
    def within_limit(self, role: str, model: Any) -> Iterator[None]:
        """Wait until a request fits the limit at the highest cost so far, or raise `OutOfMoney`."""

        def fits() -> bool:
            is_free = self.limit == math.inf or not any(model.price or ())
            at_stake = (self.in_flight + 1) * (self.highest_cost[role] or math.inf)
            return is_free or not self.in_flight or self.spent() + at_stake <= self.limit

        with self.changed:
            self.changed.wait_for(fits)
            if any(model.price or ()) and self.spent() + self.highest_cost[role] > self.limit:
                raise OutOfMoney
            self.in_flight += 1
        try:
            yield
        finally:
            with self.changed:
                self.in_flight -= 1
                self.changed.notify_all()

    def check_blanks(self, model: Any, reply: Reply) -> None:
        """Raise after many blank replies in a row, if they were the first or were cut off."""
        is_blank = not tidy_output(reply.output)
        self.has_answered |= not is_blank
        self.blanks.append(is_blank and (reply.cut_off or not self.has_answered))
        if sum(self.blanks) == MOST_BLANKS:
            self.blanks.clear()
            cause = "A reasoning model may use up `max_tokens` before it answers: raise that."
            if reply.refused:
                cause = "The server refused the last as too long, or for its content."
            raise RuntimeError(f"{model.name} gave {MOST_BLANKS} blank replies in a row. {cause}")

    def record(self, role: str, model: Model, replies: list[Reply], keys: list[str]) -> None:
        """Count the replies, and keep those that have `keys`."""
        read = sum(reply.input_tokens for reply in replies)
        written = sum(reply.output_tokens for reply in replies)
        per_input, per_output = getattr(model, "price", None) or (0, 0)
        cost = (read * per_input + written * per_output) / 1e6
        usage = dict(zip(USAGE, [len(replies), read, written, cost], strict=True))
        kept = dict(zip(keys, replies, strict=False))
        is_function = isinstance(model, FunctionModel)
        self.write({"role": role, "usage": usage, "replies": kept, "function": is_function})

    def count(self, role: str, what: str, number: int) -> None:
        self.write({"role": role, "usage": {what: number}})

    def forget_functions(self) -> None:
        """Drop the replies of models that are functions, since the user has corrected one."""
        self.write({"forget": True})

    def write(self, entry: dict[str, Any]) -> None:
        with self.changed:
            self.apply(entry)
            if self.path:
                with naming_a_full_disk(self.path):
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    with self.path.open("a", encoding="utf-8") as file:
                        file.write("\n" + json.dumps(entry))

    def apply(self, entry: dict[str, Any]) -> None:
        if entry.get("forget"):
            self.replies = {k: r for k, r in self.replies.items() if k not in self.from_functions}
            return
        role = entry["role"]
        self.usage[role].update(entry["usage"])
        self.highest_cost[role] = max(self.highest_cost[role], entry["usage"].get("cost", 0))
        for key, reply in entry.get("replies", {}).items():
            self.replies[key] = Reply(*reply)
            if entry["function"]:
                self.from_functions.add(key)


ACTIVE: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def current() -> Ledger:
    """The ledger of the run or comparison that is under way, or else a new one."""
    return ACTIVE.get() or Ledger()
