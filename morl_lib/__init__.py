"""Multi-objective reinforcement learning for discrete prompts."""

from morl_lib import rewards
from morl_lib.api import compare, optimize, score
from morl_lib.base import moved
from morl_lib.compose import Compose
from morl_lib.files import DataFile
from morl_lib.goal import tchebycheff
from morl_lib.learning.shortlist import Shortlist
from morl_lib.learning.trials import Trials
from morl_lib.methods import by_gradients
from morl_lib.models import HFModel
from morl_lib.run.folder import load_run
from morl_lib.run.result import Result
from morl_lib.search import Search
from morl_lib.sql import SQL

moved.install()

__all__ = [
    "SQL",
    "Compose",
    "DataFile",
    "HFModel",
    "Result",
    "Search",
    "Shortlist",
    "Trials",
    "by_gradients",
    "compare",
    "load_run",
    "optimize",
    "rewards",
    "score",
    "tchebycheff",
]
