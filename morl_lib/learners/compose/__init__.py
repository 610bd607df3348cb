"""The `compose` learner: a prompt of an instruction, examples and perhaps some learned tokens."""

from morl_lib.learners.compose.learner import Compose

__all__ = ["Compose"]
