"""A task's rows: read from files or from memory, and split."""

from morl_lib.data.data_file import DataFile
from morl_lib.data.table import as_table
from morl_lib.runs.rows import cross, split

__all__ = ["DataFile", "as_table", "cross", "split"]
