"""Multi-objective reinforcement learning for discrete prompts."""

from morl_lib import rewards
from morl_lib.api import optimize, score
from morl_lib.files import DataFile
from morl_lib.goal import tchebycheff
from morl_lib.models import HFModel
from morl_lib.search import Search
from morl_lib.shortlist import Shortlist
from morl_lib.sql import SQL
from morl_lib.store.runs import Result, load_run

__all__ = [
    "SQL",
    "DataFile",
    "HFModel",
    "Result",
    "Search",
    "Shortlist",
    "load_run",
    "optimize",
    "rewards",
    "score",
    "tchebycheff",
]
