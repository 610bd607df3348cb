"""A notebook panel for saved runs. It loads no model until it is asked to try a prompt."""

from morl_lib.study.explorer.panel import Explorer

__all__ = ["Explorer"]
