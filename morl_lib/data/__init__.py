"""Reads your own data, from a file or from memory. The paper's corpora need none of it."""

from morl_lib.data.data_file import DataFile
from morl_lib.data.table import as_table

__all__ = ["DataFile", "as_table"]
