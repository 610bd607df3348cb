"""What a server's response says: a reply, or an error with its reason and the time to wait."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from morl_lib.engine.text import with_opened_thoughts
from morl_lib.runs.layout import rough_tokens
from morl_lib.runs.models import Reply, saveable

TIMED_OUT = 504  # the status given to a request that got no response in time
NO_RESPONSE = 502  # and to a response that was lost, or holds no reply
NOT_CONNECTED = 503  # and to a request that never reached the server
BAD_REQUEST = (400, 413, 422)  # the text may be at fault, or the settings
BUSY = (409, 429, 503, 529)  # the server did no work, and may be asked again
LEAST_CONTEXT = 500  # no server cuts a text to fewer tokens
# No tokenizer needs fewer tokens for a word, a letter or digit, or a Chinese character.
LEAST_TOKENS = {r"\S+": 0.9, r"\w": 0.15, "[\u3400-\u9fff]": 0.4}
LEAST_LIMIT = 16  # a text that leaves room for fewer output tokens is too long

TOO_LONG = re.compile(r"context.(length|size|window)|maximum model length|too long", re.IGNORECASE)
FILTERED = re.compile(
    r"content.(filter|policy|management)|moderation|flagged|guardrail|invalid_prompt", re.IGNORECASE
)
ROLE = re.compile(r"(?i)\broles?\b|(system|developer) (message|instruction|prompt)")
DURATION = r"(?:\d[\d.]* ?(?:hours?|minutes?|seconds?|min|sec|ms|[hms])(?![a-z]) ?)+"
WAIT = re.compile(rf"(?:again|retry|wait)\D{{0,20}}({DURATION})", re.IGNORECASE)


class Fault(NamedTuple):
    """A response with no reply in it."""

    status: int
    reason: str
    wait: float | None = None
    """The seconds after which the server asks to be tried again."""

    def may_pass(self) -> bool:
        return self.status in BUSY or self.may_be_billed()

    def may_be_billed(self) -> bool:
        return (self.timed_out() or self.status >= 500) and self.status not in BUSY

    def timed_out(self) -> bool:
        return self.status in (408, TIMED_OUT, 524)

    def renames_limit(self) -> bool:
        """Whether it wants `max_completion_tokens`, as a reasoning model does."""
        return bool(re.search(r"supported.*max_completion_tokens", self.reason))

    def ran_out_of_tokens(self) -> bool:
        return "max_tokens or model output limit was reached" in self.reason

    def objects_to_a_role(self) -> bool:
        is_refusal = self.status in (*BAD_REQUEST, 500)  # a chat template's error may give a 500
        return is_refusal and bool(ROLE.search(self.reason))

    def blame(self) -> str:
        """What is wrong with this one text, if the reason says so. Otherwise it is empty."""
        is_refusal = self.status in (*BAD_REQUEST, 403)
        if (is_refusal and TOO_LONG.search(self.reason)) or "exceed_context_size" in self.reason:
            return "It is too long."
        return "A content filter refuses it." if is_refusal and FILTERED.search(self.reason) else ""

    def smaller_limit(self, limit: int, is_first: bool) -> int | None:
        """A limit of output tokens to try next, if the reason objects to this one.

        A reason often names the context's size and the text's, whose difference is the room left.
        Some give only a bound on the text's size, so a limit that fails again is halved.
        """
        numbers = set(map(int, re.findall(r"\d+", self.reason)))
        if self.status not in BAD_REQUEST or limit not in numbers:
            return None
        numbers -= {limit, self.status}
        sizes = [number for number in numbers if number - limit not in numbers]  # without a total
        gaps = [larger - smaller for larger in sizes for smaller in sizes]
        room = max((gap for gap in gaps if is_first and 0 < gap < limit), default=limit // 2)
        return room if room >= LEAST_LIMIT else None


def read(status: int, headers: Mapping[str, str], text: str, sent: str) -> Reply | Fault:
    """The reply to the text `sent`, without any reasoning that comes in a field of its own."""
    body: Any = None
    with suppress(ValueError):
        body = json.loads(text)
    if isinstance(body, list) and body:
        body = body[0]
    body = body if isinstance(body, dict) else {}
    [choice, *_] = body.get("choices") or [{}]
    error = body.get("error") or choice.get("error")
    if status == 200 and choice and not error and choice.get("finish_reason") != "error":
        return reply_in(choice, body.get("usage") or {}, sent)

    reason = json.dumps(error, ensure_ascii=False) if error else text
    if status == 200 and not error:
        reason = f"Its response holds no reply. Check whether `base_url` needs /v1. {text}"
    if status == 200:
        status = status_in(error, reason)
    return Fault(status, reason, wait_in(headers, reason))


def reply_in(choice: dict[str, Any], usage: dict[str, Any], sent: str) -> Reply:
    message = choice.get("message") or {}
    text = message.get("content") or choice.get("text") or ""
    if isinstance(text, list):
        text = "".join(part.get("text", "") for part in text if part.get("type") == "text")
    input_tokens = usage.get("prompt_tokens") or rough_tokens(sent)
    written = usage.get("completion_tokens") or rough_tokens(text)
    # Some servers count reasoning only in the total.
    output_tokens = max(written, (usage.get("total_tokens") or 0) - input_tokens)
    is_cut_off = choice.get("finish_reason") == "length"
    is_refused = bool(message.get("refusal")) or choice.get("finish_reason") == "content_filter"
    output = saveable(with_opened_thoughts(text))
    return Reply(output, input_tokens, output_tokens, is_cut_off, refused=is_refused)


def was_shortened(reply: Reply, sent: str) -> bool:
    """Whether the server dropped part of the text to fit its context, as Ollama does."""
    if reply.input_tokens < LEAST_CONTEXT:
        return False
    least = max(tokens * len(re.findall(unit, sent)) for unit, tokens in LEAST_TOKENS.items())
    return reply.input_tokens < least


def status_in(error: Any, reason: str) -> int:
    """The true status of an error that came with the status 200."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return 400 if TOO_LONG.search(reason) or FILTERED.search(reason) else NO_RESPONSE


def wait_in(headers: Mapping[str, str], reason: str) -> float | None:
    """The longest wait that the headers or the reason name, in seconds."""
    waits = []
    for name, seconds in {"retry-after": 1, "retry-after-ms": 0.001}.items():
        with suppress(KeyError, ValueError):
            waits.append(float(headers[name]) * seconds)
    for duration in WAIT.findall(reason):
        with suppress(ValueError):
            waits.append(pd.Timedelta(duration.lower()).total_seconds())
    return max(waits, default=None)
