"""A hosted model, behind any server that speaks OpenAI's API."""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, quote_plus, unquote, urlencode, urlsplit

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
from morl_lib.optimizer.connection import Connection
from morl_lib.optimizer.sender import Sender
from morl_lib.runs.identity.fingerprint import is_secret
from morl_lib.runs.layout import rough_tokens
from morl_lib.runs.ledger import Ledger, current
from morl_lib.runs.models import Model, Reply, Request

OPENAI = "https://api.openai.com/v1"
OPENAI_KEY = "OPENAI_API_KEY"
OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
NO_KEY = "no-key"  # a placeholder, which a local server accepts
CHAT_TOKENS = 1024  # the limit for a chat reply, unless `max_tokens` is given
TOKEN_SLACK = 16  # a plain completion may have twice its input's tokens, plus this many
CLIENT_OPTIONS = ("extra_headers", "extra_query")  # all others go into a request's body
NOT_IDENTITY = {"concurrency", "price", "timeout", "retries"}  # these do not affect the outputs
PUBLIC_QUERY = "api-version"  # Azure's. Any other part of a query may be a key
SHORTEST_SECRET = 4  # characters; hiding a shorter value would garble an error
LONGEST_REASON = 800  # characters of a server's reason that are shown
# Options that constrain outputs. They would spoil a verdict or a rewrite.
CONSTRAINT = re.compile(r"stop.*|grammar|json_schema|guided_.+|structured_outputs|response_format")
# Options that say where and how a model runs. A helper shares only these with the task's model.
CONNECTION = re.compile(
    r"extra_(headers|query)|provider|route|models|user|metadata|store|service_tier|keep_alive"
    r"|reasoning.*|.*think.*|chat_template_kwargs"
)


class Endpoint(Model):
    """A named model on an OpenAI-compatible server, to use as task model, judge or rewriter."""

    kind: Literal["endpoint"] = "endpoint"
    name: str
    base_url: str | None = Field(None, repr=False)
    """The server's address; by default `OPENAI_BASE_URL`, or else OpenAI's API."""
    api_key: SecretStr | None = Field(None, exclude=True)
    api_key_env: str | None = None
    """The environment variable that holds the key, unless `api_key` is given.

    By default it is `OPENAI_API_KEY` for OpenAI and `OPENAI_BASE_URL`, and none for other servers.
    """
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
    unsaved: dict[str, list[str]] = Field(default_factory=dict, repr=False)
    """Filled in on saving: the names of the secrets that were left out, for an export."""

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
        if given and "@" in given and re.search(r":(?!\d*$)[^@\]]*$", urlsplit(given).netloc):
            raise ValueError("In `base_url`, percent-encode the password: write / as %2F.")
        return given

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, given: str | None) -> str | None:
        if given and (not given.isidentifier() or is_secret("", given)):
            raise ValueError("`api_key_env` must be a variable's name. Give a key as `api_key`.")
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
        return public_address(given) if given else None

    @field_serializer("options")
    def _public_options(self, given: dict[str, Any]) -> dict[str, Any]:
        public = {name: value for name, value in given.items() if name not in CLIENT_OPTIONS}
        version = given.get("extra_query", {}).get(PUBLIC_QUERY)
        if version:
            public["extra_query"] = {PUBLIC_QUERY: version}
        return dict(public_part(public))

    @field_serializer("unsaved")
    def _names_of_secrets(self, given: dict[str, list[str]]) -> dict[str, list[str]]:
        login = ["Authorization"] if urlsplit(self.base_url or OPENAI).username else []
        names = {
            "key": ["api_key"] if self.api_key else [],
            "headers": [*self.options.get("extra_headers", {}), *login],
            "query": [name for name in self.query() if name != PUBLIC_QUERY],
        }
        return given | {kind: some for kind, some in names.items() if some}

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
        options = without(self.options, lambda name, _: CONSTRAINT.fullmatch(name))
        changes = {"max_tokens": limit, "response_format": None, "options": options}
        return self.model_copy(update=changes)

    def beside(self, model: Model) -> Self:
        shared = model.body() if isinstance(model, Endpoint) else {}

        def shapes_the_task(name: str, value: Any) -> bool:
            return name in shared and shared[name] == value and not CONNECTION.fullmatch(name)

        options = without(self.options, shapes_the_task)
        return super().beside(model).model_copy(update={"options": options})

    def is_openai(self) -> bool:
        """Whether this is the server that the variables `OPENAI_…` are meant for."""
        homes = [OPENAI, os.getenv("OPENAI_BASE_URL") or OPENAI]
        return public_address(self.base_url or OPENAI) in map(public_address, homes)

    def key_variable(self) -> str | None:
        return self.api_key_env or (OPENAI_KEY if self.is_openai() else None)

    def key(self) -> str:
        variable = self.key_variable()
        given = (
            self.api_key.get_secret_value() if self.api_key else variable and os.getenv(variable)
        )
        return (given or "").strip() or NO_KEY

    def headers(self) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {self.key()}"}
        if self.is_openai():
            headers |= {name: os.getenv(each, "") for name, each in OPENAI_HEADERS.items()}
        headers |= self.options.get("extra_headers", {})
        return {name.title(): str(value).strip() for name, value in headers.items() if value}

    def query(self) -> dict[str, str]:
        given = dict(parse_qsl(urlsplit(self.base_url or OPENAI).query))
        given |= self.options.get("extra_query", {})
        return {name: str(value) for name, value in given.items()}

    def url(self) -> str:
        address = urlsplit(self.base_url or OPENAI)
        path = address.path.rstrip("/") + ("/chat/completions" if self.chat else "/completions")
        return address._replace(path=path, query=urlencode(self.query())).geturl()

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
        return current().ask("model", self, requests)

    def sender(self, ledger: Ledger, asker: tuple[str, str]) -> Sender:
        return Sender(Connection(self, ledger, asker))

    def failure(self, reason: str, status: int | None = None) -> ConnectionError:
        place = self.describe()["base_url"] or "OpenAI"
        message = f"{self.name} at {place} failed. {self.without_secrets(reason)}"
        if status in (401, 403) and self.key() == NO_KEY:
            remedy = self.key_variable() or "`api_key`, or name its variable in `api_key_env`"
            message += f" No key was sent: set {remedy}."
        return ConnectionError(message)

    def without_secrets(self, reason: str) -> str:
        """A server's reason, fit to show. Some quote the request, and a notebook would save it."""
        address = urlsplit(self.base_url or OPENAI)
        login = unquote(address.netloc.rpartition("@")[0])
        query = [value for name, value in self.query().items() if name != PUBLIC_QUERY]
        values = [login, base64.b64encode(login.encode()).decode(), unquote(address.password or "")]
        values += [self.key(), *self.headers().values(), *query, *secrets_in(self.body())]
        values += [value.rpartition(" ")[2] for value in values]  # as after "Bearer"
        values += [
            form for value in values for form in (quote_plus(value), json.dumps(value)[1:-1])
        ]
        for value in sorted(values, key=len, reverse=True):
            if len(value) >= SHORTEST_SECRET:
                reason = reason.replace(value, "…")
        return reason[:LONGEST_REASON]


def public_address(url: str) -> str:
    """The address without its password or query string, since either may contain an API key."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def without(options: dict[str, Any], drops: Callable[[str, Any], Any]) -> dict[str, Any]:
    """The options, less those for which `drops(name, value)` holds, within `extra_body` too."""
    kept = {k: v for k, v in options.items() if k == "extra_body" or not drops(k, v)}
    if "extra_body" in kept:
        kept["extra_body"] = without(kept["extra_body"], drops)
    return kept


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from secrets_in(part, str(key))
    elif isinstance(value, list):
        for part in value:
            yield from secrets_in(part, name)
    elif is_secret(name, value):
        yield str(value)


def public_part(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(public_part, value))
    if not isinstance(value, dict):
        return value
    return {key: public_part(part) for key, part in value.items() if not is_secret(key, part)}
