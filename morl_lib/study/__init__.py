"""The paper's study, and all that its notebooks use.

`__init__.pyi` says where each name is. It is imported on first use, since torch takes seconds.
`lazy_loader` cannot serve here: some names come from outside this package, and some functions
have the name of their module.
"""

import ast
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
HOMES = {  # None for a name that is itself a module
    alias.name: line.module
    for line in STUB.body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}
__all__ = sorted(HOMES)


class Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = HOMES[name]
        return getattr(import_module(home), name) if home else import_module(f"{__name__}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing the module `claims` must not hide the function `claims`, and so on."""
        if not (HOMES.get(name) and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = Package
