"""A user's data as a table of cells, indexed by where each row stands in its source."""

from morl_lib.files.data_file import DataFile

__all__ = ["DataFile"]
