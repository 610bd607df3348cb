"""The options of `compose`. `docs/parameters.md` explains each."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import (
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    field_validator,
)

from morl_lib.base import limits
from morl_lib.base.describe import describe
from morl_lib.learners.function import TrialsLearner
from morl_lib.learners.shortlist import Shortlist
from morl_lib.models.hf import HFModel

Rewriter = Annotated[
    str | HFModel | Callable[[list[str]], Any],
    PlainSerializer(
        lambda given: given if isinstance(given, str) else describe(given), when_used="json"
    ),
]


class Options(TrialsLearner):
    examples: NonNegativeInt | None = None
    example: str | None = None
    tokens: int = Field(0, ge=0, le=limits.PROMPT_TOKENS)
    rewriter: Rewriter | None = None
    max_tokens: PositiveInt | None = None
    max_opening: float | None = Field(None, gt=0, le=1)
    tokenizer: str = "distilbert/distilgpt2"
    shortlist: Shortlist | None = Shortlist()

    @field_validator("example")
    @classmethod
    def _check_example(cls, given: str | None) -> str | None:
        if given is not None and "{output}" not in given:
            raise ValueError(f"The example {given!r} has no {{output}}.")
        return given
