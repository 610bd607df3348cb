"""The options of the search. `docs/parameters.md` explains each."""

from pydantic import Field, NonNegativeInt, PositiveInt

from morl_lib.base import limits
from morl_lib.learners.protocol import Learner
from morl_lib.learners.shortlist import Shortlist

RUNGS = 3  # in a race; each has a quarter of the prompts of the last, on twice the inputs


class Options(Learner):
    prompt_length: int = Field(5, ge=1, le=limits.PROMPT_TOKENS)
    whole_words: bool = False
    tokenizer: str = "distilbert/distilgpt2"
    shortlist: Shortlist | None = Shortlist()

    rounds: PositiveInt = 32
    candidates: int = Field(64, ge=4 ** (RUNGS - 1))
    samples: PositiveInt | None = None
    scouts: NonNegativeInt = 4
    gradient_steps: NonNegativeInt = 40
    auditions: NonNegativeInt = 768

    finalists: PositiveInt = 6
    validation_inputs: PositiveInt = 100

    @property
    def trial_outputs(self) -> int:
        """For one prompt on one input."""
        return self.samples or 1
