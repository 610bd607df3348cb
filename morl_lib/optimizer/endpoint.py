"""A hosted model, behind any server that speaks OpenAI's API."""

import json
import os
import re
import warnings
from functools import cache
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_serializer,
    field_validator,
)

from morl_lib.engine.stops import Stop
from morl_lib.engine.text import with_opened_thoughts, without_trailing_spaces
from morl_lib.runs.identity.fingerprint import is_secret
from morl_lib.runs.layout import rough_tokens
from morl_lib.runs.models import Model, Reply, Request, saveable

CHAT_TOKENS = 1024  # the limit for a chat reply, unless `max_tokens` is given
TOKEN_SLACK = 16  # a plain completion may have twice its input's tokens, plus this many
CLIENT_OPTIONS = ("extra_headers", "extra_query")  # all others go into a request's body
NOT_IDENTITY = {"concurrency", "price", "timeout", "retries"}  # these do not affect the outputs
# Errors from OpenAI, Azure, vLLM, llama.cpp and others that are due to one text, not a setting.
TOO_LONG = re.compile(r"context.(length|size|window)|maximum model length|too long", re.IGNORECASE)
FILTERED = re.compile(
    r"content.(filter|policy|management)|moderation|invalid_prompt", re.IGNORECASE
)
OUT_OF_TOKENS = re.compile(r"max_tokens or model output limit was reached")
# Options that shape a task's outputs, and would spoil a verdict or a rewrite.
SHAPING = re.compile(r"stop|grammar|json_schema|guided_\w+|structured_outputs|response_format")
RENAMED_LIMIT = re.compile(r"supported.*max_completion_tokens")  # a reasoning model's error


class Endpoint(Model):
    """A named model on an OpenAI-compatible server, to use as task model, judge or rewriter."""

    kind: Literal["endpoint"] = "endpoint"
    name: str
    base_url: str | None = Field(None, repr=False)
    """The server's address; by default `OPENAI_BASE_URL`, or else OpenAI's API."""
    api_key: SecretStr | None = Field(None, exclude=True)
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key, unless `api_key` is given."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy decoding. By default the server chooses the temperature."""
    max_tokens: PositiveInt | None = None
    system: str | None = None
    response_format: dict[str, Any] | None = None
    chat: bool = True
    """False sends plain text, to the server's `completions`."""
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Extra fields for each request, such as `top_k` or `reasoning_effort`."""
    price: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """Dollars for a million input tokens, and for a million output tokens."""
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 120
    """Seconds to wait for each attempt at a request."""
    retries: NonNegativeInt = 6

    def __init__(
        self, name: str | None = None, base_url: str | None = None, **options: Any
    ) -> None:
        address = base_url or os.getenv("OPENAI_BASE_URL")
        super().__init__(**options | {"name": name, "base_url": address})

    @field_validator("base_url")
    @classmethod
    def _check_address(cls, given: str | None) -> str | None:
        if given and urlsplit(given).scheme not in ("http", "https"):
            raise ValueError("`base_url` must start with http:// or https://.")
        return given

    @field_validator("options")
    @classmethod
    def _check_options(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in ("model", "messages", "prompt", "stream", "n", "temperature", "max_tokens"):
            if name in given:
                raise ValueError(f"`options` cannot hold {name!r}, which the Endpoint sets itself.")
        return given

    @field_serializer("base_url")
    def _address(self, given: str | None) -> str | None:
        """The address without its password or query string, since either may contain an API key."""
        if not given:
            return None
        parts = urlsplit(given)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    @field_serializer("options")
    def _public_options(self, given: dict[str, Any]) -> dict[str, Any]:
        public = {name: value for name, value in given.items() if name not in CLIENT_OPTIONS}
        version = given.get("extra_query", {}).get("api-version")  # Azure's
        if version:
            public["extra_query"] = {"api-version": version}
        return dict(without_secrets(public))

    def describe(self) -> Any:
        return self.model_dump(mode="json", exclude=NOT_IDENTITY)

    def is_greedy(self) -> bool:
        return self.temperature == 0

    def is_hosted(self) -> bool:
        return True

    def is_chat(self) -> bool:
        return self.chat

    def for_task(self, template: str, references: list[str]) -> Self:
        if self.system and not self.chat:
            raise ValueError("A `system` message needs a chat. Leave out `chat=False`.")
        if self.max_tokens or not references:
            return self
        needed = 2 * max(map(rough_tokens, references)) + TOKEN_SLACK
        limit = max(needed, CHAT_TOKENS) if self.chat else needed
        return self.model_copy(update={"max_tokens": limit})

    def as_helper(self, tokens: int) -> Self:
        default = CHAT_TOKENS if self.chat else 0
        limit = max(self.max_tokens or default, tokens)
        options = {name: v for name, v in self.options.items() if not SHAPING.fullmatch(name)}
        changes = {"max_tokens": limit, "response_format": None, "options": options}
        return self.model_copy(update=changes)

    def key(self) -> str:
        """The API key, or a placeholder, which a local server accepts."""
        given = self.api_key.get_secret_value() if self.api_key else os.getenv(self.api_key_env)
        return (given or "").strip() or "no-key"

    def load(self) -> "Connection":
        return connect(self.name, self.base_url, self.key(), self.timeout, self.retries)

    def limit(self, text: str) -> int:
        """The token limit for the reply to an input."""
        default = CHAT_TOKENS if self.chat else 2 * rough_tokens(text) + TOKEN_SLACK
        return self.max_tokens or default

    def body(self) -> dict[str, Any]:
        """The fields of every request, other than the model, the text and the token limit."""
        own: dict[str, Any] = {
            "temperature": self.temperature,
            "response_format": self.response_format,
        }
        body = {name: value for name, value in own.items() if value is not None} | self.options
        body |= body.pop("extra_body", {})
        return {name: value for name, value in body.items() if name not in CLIENT_OPTIONS}

    def answer(self, requests: list[Request], stop: Stop | None) -> list[Reply]:
        return [self.load().ask(self, request) for request in requests]


class Connection:
    """One server. The `openai` client retries rate limits, time-outs and errors, with backoff."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.limit_name = "max_tokens"

    def ask(self, model: Endpoint, request: Request) -> Reply:
        import openai

        for _ in range(model.retries + 1):
            limit_name = self.limit_name
            try:
                response = self.send(model, request, limit_name)
            except openai.APIError as error:
                said = f"{error.message} {error.code} {error.type}"
                is_refusal = getattr(error, "status_code", 0) in (400, 413, 422)
                if is_refusal and limit_name == "max_tokens" and RENAMED_LIMIT.search(said):
                    self.limit_name = "max_completion_tokens"
                    return self.ask(model, request)
                if is_refusal and OUT_OF_TOKENS.search(said):
                    return Reply("", rough_tokens(request.text), model.limit(request.input), True)
                if (is_refusal and TOO_LONG.search(said)) or "exceed_context_size" in said:
                    return blank(model, "the server finds it too long")
                if is_refusal and FILTERED.search(said):
                    return blank(model, "the server's content filter refuses it")
                raise failure(model, error.message) from None
            except json.JSONDecodeError:  # as from a proxy that lost the answer
                continue
            if getattr(response, "choices", None) and response.choices[0].finish_reason != "error":
                return read(model, request, response)
        raise failure(model, "its responses contain no reply. Check whether `base_url` needs /v1.")

    def send(self, model: Endpoint, request: Request, limit_name: str) -> Any:
        options = {name: model.options[name] for name in CLIENT_OPTIONS if name in model.options}
        body = model.body()
        if "max_completion_tokens" not in body:
            body[limit_name] = model.limit(request.input)
        if model.chat:
            messages: Any = request.messages(model.system)
            create = self.client.chat.completions.create
            return create(model=model.name, messages=messages, extra_body=body, **options)
        text = without_trailing_spaces(request.text)
        return self.client.completions.create(
            model=model.name, prompt=text, extra_body=body, **options
        )


@cache
def connect(name: str, base_url: str | None, key: str, timeout: float, retries: int) -> Connection:
    import openai  # takes a second

    client = openai.OpenAI(base_url=base_url, api_key=key, timeout=timeout, max_retries=retries)
    return Connection(client)


def read(model: Endpoint, request: Request, response: Any) -> Reply:
    """A response as a `Reply`. Reasoning that comes in a field of its own is left out."""
    choice = response.choices[0]
    message = getattr(choice, "message", None)
    text = (getattr(message, "content", None) if model.chat else choice.text) or ""
    if isinstance(text, list):
        text = "".join(part.get("text", "") for part in text if part.get("type") == "text")
    text = with_opened_thoughts(text)
    if getattr(message, "refusal", None) or choice.finish_reason == "content_filter":
        text = blank(model, "the model or its content filter refuses it").output
    sent = " ".join(turn["content"] for turn in request.messages(model.system))
    input_tokens = getattr(response.usage, "prompt_tokens", None) or rough_tokens(sent)
    output_tokens = getattr(response.usage, "completion_tokens", None) or rough_tokens(text)
    return Reply(saveable(text), input_tokens, output_tokens, choice.finish_reason == "length")


def blank(model: Endpoint, why: str) -> Reply:
    warnings.warn(f"An output of {model.name} counts as blank, since {why}.", stacklevel=1)
    return Reply("", refused=True)


def failure(model: Endpoint, said: str) -> ConnectionError:
    """The error to raise. It hides the key, which some servers quote and a notebook would save."""
    place = model.describe()["base_url"] or "OpenAI"
    return ConnectionError(f"{model.name} at {place} failed: {said.replace(model.key(), '…')}")


def without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: without_secrets(part) for key, part in value.items() if not is_secret(key, part)}
