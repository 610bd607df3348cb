"""The `search` learner: propose prompts from an archive of scored outputs, and race them."""

from morl_lib.optimizer.search.learner import Search

__all__ = ["Search"]
