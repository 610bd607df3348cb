"""What a cell may hold, and the text that it becomes."""

import datetime
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from morl_lib.runs import limits

CHAT_COLUMNS = ("messages", "conversations", "conversation")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


@dataclass(frozen=True)
class NoValue:
    """A cell that cannot be used. Its row is left out if its column is wanted."""

    why: str  # completes "the input in row 3 ..."


@dataclass(frozen=True, slots=True)
class JsonNumber:
    """A number as a JSON file spells it, so that 1.50 keeps its zero."""

    text: str

    def __repr__(self) -> str:
        return self.text


MISSING = NoValue("is missing")
EMPTY = NoValue("is empty")
PAST_THE_END = NoValue("is missing, as the columns differ in length")
SCALARS = (int, float, np.number, np.bool_, Decimal, JsonNumber, datetime.date, datetime.time)

Cell = str | list[Any] | dict[str, Any] | NoValue


def folded(name: object) -> str:
    """A column's name without letter case, outer spaces or a byte-order mark."""
    return str(name).removeprefix("\ufeff").strip().casefold()


def has_name(names: Iterable[Any], name: str) -> bool:
    return folded(name) in map(folded, names)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def is_nested(cell: Any) -> bool:
    """Whether a cell is a dict, or a list that holds dicts or lists."""
    if is_list(cell):
        return any(isinstance(item, Mapping) or is_list(item) for item in cell)
    return isinstance(cell, Mapping)


def check_count(count: int, source: object) -> None:
    if count > limits.ROWS:
        raise ValueError(
            f"There are more than {limits.ROWS:,} rows in {source}; the limit is {limits.ROWS:,}. "
            "Give a sample of them."
        )


def as_texts(column: pd.Series, role: str, source: str) -> list[Cell]:
    """A column's cells as text. Any but an input may be a list, or a dict.

    A reference's dict becomes JSON text. In a further column, nested values are as JSON loads them.
    """
    if column.dtype.kind == "M":  # pandas leaves out the times if all are midnight
        column = column.astype(str).where(column.notna())
    # As a Python float, a float32 of 0.1 would gain digits.
    cells = list(column.array) if column.dtype.kind == "f" else column.tolist()
    # One missing value turns a column of integers into floats.
    floats = (cell for cell in cells if isinstance(cell, float | np.floating))
    integers = all(np.isnan(cell) or float(cell).is_integer() for cell in floats)

    def text_of(cell: Any) -> str | NoValue:
        if isinstance(cell, str):
            return checked_text(cell) if cell.strip() else EMPTY
        if cell is PAST_THE_END:
            raise ValueError(cell.why)
        if isinstance(cell, NoValue):
            return cell
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            return MISSING
        if integers and isinstance(cell, float | np.floating) and float(cell).is_integer():
            return str(int(cell))
        if isinstance(cell, SCALARS):
            return str(cell)
        if isinstance(cell, Mapping) and role == "reference":
            return json_text(cell)
        if isinstance(cell, Mapping) and cell:
            example = f"{column.name}.{next(iter(cell))}"
            raise ValueError(f"is {cell!r:.80}, not text. Name a part, such as {example!r}")
        raise ValueError(f"is {cell!r:.80}, not text")

    texts: list[Cell] = []
    for place, cell in zip(column.index.tolist(), cells, strict=True):
        try:
            if role not in ("input", "reference") and is_nested(cell):
                texts.append(json.loads(json_text(cell)))
            elif is_list(cell) and role != "input":
                texts.append([text if isinstance(text, str) else "" for text in map(text_of, cell)])
            else:
                texts.append(text_of(cell))
        except (ValueError, TypeError) as error:
            raise ValueError(f"In {source}, the {role} in {place} {error}.") from None
    return texts


def checked_text(text: str) -> str:
    if len(text) > limits.CHARACTERS:
        raise ValueError(f"has {len(text):,} characters; the limit is {limits.CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds {text[error.start]!r}, which is half of a character") from None
    return str(text)


def json_text(cell: Any) -> str:
    return checked_text(json.dumps(cell, ensure_ascii=False, default=json_value))


def json_value(value: Any) -> Any:
    """What `json.dumps` writes for a value whose type it does not know."""
    if isinstance(value, JsonNumber):
        return json.loads(value.text)
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SCALARS):
        return str(value)
    raise ValueError(f"holds {value!r:.80}, which JSON cannot express")


def is_chat(cell: Any) -> bool:
    """A list of turns, with `role` and `content` or, as in ShareGPT, `from` and `value`."""
    if not is_list(cell) or len(cell) == 0:
        return False
    return all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in cell)


def texts_by_role(chat: Any) -> dict[str, Any]:
    """A chat's text for each role. A cell that is no chat counts as the user's text."""
    if not is_chat(chat):
        return {"user": None if is_list(chat) and len(chat) == 0 else chat}
    spoken = [role for role in map(role_of, chat) if role != "system"]
    if spoken not in (["user"], ["user", "assistant"]):
        return {"user": NoValue("is a chat, but not one user's turn and at most one reply")}
    return {role_of(turn): content_of(turn) for turn in chat}


def reply_or_cell(cell: Any) -> Any:
    """A reference may be written as a chat that ends with the assistant's turn."""
    if is_chat(cell) and role_of(cell[-1]) == "assistant":
        return content_of(cell[-1])
    return cell


def role_of(turn: Mapping[str, Any]) -> str:
    role = folded(turn.get("role", turn.get("from")))
    return ROLES.get(role, role)


def content_of(turn: Mapping[str, Any]) -> Any:
    content = turn.get("content", turn.get("value"))
    if not is_list(content):
        return content
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        return NoValue("has a part that is not text")
    return "\n".join(texts)
