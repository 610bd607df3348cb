"""Notices edits to the algorithm: in the core's files, or in the step that notebook 01 defines.

`released.json` has a checksum of each of the core's definitions, and of every released `step`.
A run records only code that differs from those, so a new release changes no run's identity.
"""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from morl_lib import losses, methods, policy, sql
from morl_lib.runs.identity import fingerprint
from morl_lib.runs.identity.describe import CODE, describe, edited
from morl_lib.runs.saving.storage import digest, read_json

RELEASED_FILE = Path(__file__).with_name("released.json")
RELEASED = read_json(RELEASED_FILE)
NOT_CODE = ("annotation", "returns", "ctx")  # parts of a syntax tree that do not affect behaviour
TAG_LENGTH = 6  # characters of a checksum that tell two edits apart in a table


def checksum(statement: ast.AST) -> str:
    """A checksum that ignores comments, docstrings, layout, types and Python's version."""

    def is_docstring(node: Any) -> bool:
        return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

    def plain(node: Any) -> Any:
        if isinstance(node, list):
            return [plain(item) for item in node if not is_docstring(item)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.AnnAssign) and node.value:
            node = ast.Assign([node.target], node.value)
        parts = {name: plain(part) for name, part in ast.iter_fields(node) if name not in NOT_CODE}
        return [type(node).__name__, {k: v for k, v in parts.items() if v not in ("None", [])}]

    return digest(plain(statement))


def global_names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a top-level statement reads, and those that it assigns."""
    code = compile(ast.Module([statement], []), "", "exec")
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    read = {each.argval for each in fingerprint.all_steps(code) if each.opname in loads}
    assigned = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}
    return read, assigned


def reachable(names: Iterable[str], reads: dict[str, set[str]]) -> set[str]:
    """The `names`, and all that they read in turn, given what each definition `reads`."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in reads and name not in found:
            found.add(name)
            waiting += reads[name]
    return found


def read_core() -> tuple[dict[str, ast.stmt], dict[str, set[str]]]:
    """Each definition in the core's four files, and the names that each reads."""
    statements: dict[str, ast.stmt] = {}
    reads: dict[str, set[str]] = {}
    for module in (methods, losses, policy, sql):
        for statement in ast.parse(inspect.getsource(module)).body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
                read, assigned = global_names(statement)
                statements |= dict.fromkeys(assigned, statement)
                reads |= dict.fromkeys(assigned, read)
    return statements, reads


# The files are read once, with the code. Saving one later changes neither until Python restarts.
CORE, CORE_READS = read_core()


def core_edits(names: Iterable[str], unused: Iterable[str] = ()) -> dict[str, Any]:
    """The edited definitions among `names` and those that they use, apart from the `unused`."""
    reads = {name: read for name, read in CORE_READS.items() if name not in unused}
    return {
        name: {"checksum": checksum(CORE[name]), "text": ast.unparse(CORE[name])}
        for name in sorted(reachable(names, reads))
        if checksum(CORE[name]) != RELEASED["core"].get(name)
    }


def policy_changes(saved: dict[str, Any]) -> list[str]:
    """How the code of `Policy` differs from that of a run with these `saved` edits."""
    names = reachable(["Policy"], CORE_READS)
    then = {name: edit for name, edit in saved.items() if name in names}
    return edit_changes(then, core_edits(names))


def definition_of(function: Any) -> ast.stmt | None:
    """A function's syntax tree, if Python still has its source."""
    with suppress(OSError, TypeError, SyntaxError):
        return ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    return None


def is_released_step(step: Any) -> bool:
    """Whether a function is a released `step`, whose global names still refer to the library's."""
    if step is sql.step:
        return True
    definition = definition_of(step) if inspect.isfunction(step) else None
    if definition is None or step.__closure__ or checksum(definition) not in RELEASED["steps"]:
        return False
    used = [each.argval for each in fingerprint.all_steps(step.__code__) if "GLOBAL" in each.opname]
    return all(step.__globals__.get(name) is vars(sql).get(name) for name in used)


def own_functions(step: Any) -> list[Any]:
    """A step, and the user's functions that it calls, directly or not."""
    functions = [step] if inspect.isfunction(step) else []
    for function in functions:
        for part in fingerprint.bound_to_function(function, is_own=True).values():
            if inspect.isfunction(part) and fingerprint.is_users(part) and part not in functions:
                functions.append(part)
    return functions


def describe_step(step: Callable[..., Any]) -> dict[str, Any]:
    """The edits that a user's step brings: its own, and any in the part of the core that it calls.

    Its own has its text, and checksums of its code and values.
    """
    functions = own_functions(step)
    definitions = list(filter(None, map(definition_of, functions)))
    texts = [inspect.getsource(each.__code__) for each in functions if definition_of(each)]
    own = {"checksum": digest(list(map(checksum, definitions))), "text": "\n\n".join(texts)}
    instructions = [part for each in functions for part in fingerprint.all_steps(each.__code__)]
    called = {each.argval for each in instructions if each.opcode in dis.hasname}
    return core_edits(called) | {"step": describe(step) | own}


def edit_changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each edit in which two runs differ."""
    lines = []
    for name in saved | now:
        if name not in saved:
            lines.append(f"`{name}` is now edited, but the saved run used the released one")
        elif name not in now:
            lines.append(f"the saved run used an edited `{name}`, whose text is in its params.json")
        elif identity(saved[name]) != identity(now[name]) or edited(saved[name], now[name]):
            lines.append(f"the saved run used another edit of `{name}`: see its params.json")
    return lines


def identity(edit: dict[str, Any]) -> list[Any]:
    return [edit["checksum"], edit.get("stands_for")]


def tag(edits: dict[str, Any]) -> str:
    """A short name for a run's edits, or "" if it has none. A step may read the run's `seed`."""
    parts = []
    for name, edit in edits.items():
        values = [pair for pair in edit.get(CODE, {}).items() if pair[0].split(".")[-1] != "seed"]
        parts.append([name, identity(edit), sorted(values)])
    return digest(parts)[:TAG_LENGTH] if edits else ""
