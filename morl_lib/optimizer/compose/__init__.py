"""The `compose` learner: a prompt of an instruction, examples and perhaps some learned tokens."""

from morl_lib.optimizer.compose.learner import Compose

__all__ = ["Compose"]
