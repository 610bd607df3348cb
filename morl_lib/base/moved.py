"""Keeps the modules of version 0.1 importable from where they were."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

MOVED = {  # each old module, and those that now hold its names
    "job": ["learning.job"],
    "limits": ["base.limits"],
    "prices": ["learning.floors"],
    "settings": ["base.settings", "base.describe"],
    "shortlist": ["learning.shortlist"],
    "show.export": ["run.export"],
    "store": [],
    "store.checkpoints": ["run.checkpoints"],
    "store.log": ["run.log"],
    "store.provenance": ["run.provenance"],
    "store.resume": ["run.resume"],
    "store.runs": ["run.folder", "run.result"],
    "store.storage": ["base.storage"],
    "study.corpora": ["profiles.corpora", "profiles.downloads"],
    "study.grid": ["runner.grid"],
    "study.intervals": ["base.intervals"],
    "study.kernel": ["runner.kernel"],
    "study.profile": ["profiles.profile", "profiles.loading"],
    "study.project": ["profiles.project"],
    "study.stand_in": ["profiles.stand_in"],
    "study.tasks": ["profiles.tasks"],
    "study.workers": ["runner.workers"],
    "training": ["run.training"],
    "words": ["learning.words"],
}
RENAMED = {"Entry": "Record", "Prices": "LagrangeMultipliers"}
PREFIX = "morl_lib."


class OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name.startswith(PREFIX) and name.removeprefix(PREFIX) in MOVED:
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        names: dict[str, Any] = {}
        for place in MOVED[module.__name__.removeprefix(PREFIX)]:
            names |= vars(import_module(PREFIX + place))
        names |= {old: names[new] for old, new in RENAMED.items() if new in names}
        vars(module).update({name: value for name, value in names.items() if name[0] != "_"})
        vars(module)["__getattr__"] = partial(submodule, module.__name__)


def submodule(package: str, name: str) -> ModuleType:
    """As an attribute, since `import morl_lib` once imported them all."""
    if not (name.isidentifier() and find_spec(f"{package}.{name}")):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return import_module(f"{package}.{name}")


def install() -> None:
    sys.meta_path.append(OldModules())
