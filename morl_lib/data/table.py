"""Inputs as one table: `row`, `input` and, optionally, references and further columns."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd

from morl_lib.data.cells import EMPTY, MISSING, NoValue, check_count, is_list, listed, same_name
from morl_lib.data.chats import CHAT_COLUMNS, exchange, is_chat, reply
from morl_lib.data.columns import Cell, as_texts, find_column, matching
from morl_lib.data.frames import IN_MEMORY, as_frame, warn_of_file_names

REFERENCE_LIST = "reference_list"
OWN_COLUMNS = ("row", "input", "reference", REFERENCE_LIST)


def as_table(
    data: Any,
    input_column: str = "input",
    reference_column: str | None = "reference",
    columns: Iterable[str] = (),
    every_row: bool = False,
) -> pd.DataFrame:
    """Read a file, a list of strings, or a DataFrame, Dataset or dict.

    Only the default `reference_column` may be absent, and None leaves the references out.
    If a row has several, `reference` holds the first, and `REFERENCE_LIST` all of each row's.
    `columns` names further columns to keep, as text. A row with no input or no reference is left
    out with a warning, and `row` counts those that remain; with `every_row` it is an error.
    """
    further = further_columns(columns, input_column, reference_column)
    reference_name = "reference" if reference_column is None else reference_column
    frame, source = as_frame(data, input_column, reference_name)
    if not len(frame):
        raise ValueError(f"There are no rows in {source}.")
    check_count(len(frame), source)
    frame = with_chats_opened(frame, input_column, source, "system" in further)

    inputs = find_column(frame, input_column, source, "Name one with `input_column`.")
    cells = {"input": as_texts(inputs, "input", source, lists=False)}
    absent = reference_column == "reference" and not matching(frame, "reference")
    if reference_column is not None and not absent:
        cells["reference"] = read_references(frame, reference_column, source)
    for name in further:
        texts = as_texts(find_column(frame, name, source, ""), repr(name), source)
        cells[name] = ["" if text in (EMPTY, MISSING) else text for text in texts]

    kept = usable_rows(cells, frame.index.tolist(), source, every_row)
    if source == IN_MEMORY:
        warn_of_file_names(kept["input"])
    if "reference" in kept:
        lists = kept["reference"]
        kept["reference"] = [texts[0] for texts in lists]
        if any(len(texts) > 1 for texts in lists) or has_reference_list(frame, reference_name):
            kept[REFERENCE_LIST] = lists
    order = [name for name in (*OWN_COLUMNS, *further) if name in kept]
    return pd.DataFrame(kept)[order].reset_index(names="row")


def further_columns(
    columns: Iterable[str], input_column: str, reference_column: str | None
) -> list[str]:
    """The names in `columns`, less any that the table has anyway."""
    roles = {"input": input_column, "reference": reference_column}
    given = [columns] if isinstance(columns, str) else columns
    further = [name for name in dict.fromkeys(given) if not same_name(name, roles.get(name, ""))]
    if taken := [name for name in further if name in OWN_COLUMNS]:
        raise ValueError(
            f"A further column cannot be named {taken[0]!r}, as the table's own is. Rename it."
        )
    return further


def with_chats_opened(
    frame: pd.DataFrame, input_column: str, source: str, system_wanted: bool
) -> pd.DataFrame:
    """If the inputs are chats, their turns become the input, `reference` and `system`."""
    found = matching(frame, input_column)
    if not found and input_column == "input":
        found = [column for name in CHAT_COLUMNS for column in matching(frame, name)]
    if len(found) != 1 or not any(map(is_chat, found[0].tolist())):
        return frame
    turns = pd.DataFrame([exchange(chat) for chat in found[0]], frame.index, dtype=object)
    frame = frame.copy()
    frame[input_column] = turns["user"]
    for role, name in {"assistant": "reference", "system": "system"}.items():
        if role in turns and not matching(frame, name):
            frame[name] = turns[role]
    if "system" in turns and not system_wanted:
        places = listed(turns["system"].dropna().index.tolist())
        message = f"In {source}, the system turn in {places} is not part of the input."
        warnings.warn(f"{message} It is the further column 'system'.", stacklevel=3)
    return frame


def read_references(frame: pd.DataFrame, name: str, source: str) -> list[Cell]:
    """A list of one or more texts for each row that has any."""
    column = find_column(frame, name, source, "Name one with `reference_column`.")
    cells = [reply(cell) for cell in column.tolist()]
    if has_reference_list(frame, name):  # where `reference` has been edited, the list is stale
        cells = [
            texts if is_list(texts) and list(texts[:1]) == [first] else first
            for first, texts in zip(cells, frame[REFERENCE_LIST], strict=True)
        ]
    if any(map(is_list, column.tolist())) or has_reference_list(frame, name):
        column = pd.Series(cells, column.index, object, column.name)
    try:
        texts = as_texts(column, "reference", source)
    except ValueError as error:
        raise ValueError(f"{error} For no references, give reference_column=None.") from None
    return [not_blank(cell) for cell in texts]


def not_blank(cell: Cell) -> Cell:
    if isinstance(cell, NoValue):
        return cell
    if isinstance(cell, str):
        return [cell]
    return [text for text in cell if text] or EMPTY


def has_reference_list(frame: pd.DataFrame, reference_column: str) -> bool:
    """Whether the frame has its references as `as_table` returns several."""
    if reference_column != "reference" or REFERENCE_LIST not in frame:
        return False
    return any(map(is_list, frame[REFERENCE_LIST]))


def usable_rows(
    cells: dict[str, list[Cell]], places: list[str], source: str, every_row: bool
) -> dict[str, list[Any]]:
    """The columns without the rows in which a cell has no value."""
    faults, left_out = defaultdict(list), set()
    for name, column in cells.items():
        role = name if name in OWN_COLUMNS else repr(name)
        for position, cell in enumerate(column):
            if isinstance(cell, NoValue) and position not in left_out:
                faults[role, cell.why].append(places[position])
                left_out.add(position)
    if left_out:
        causes = [f"the {role} in {listed(rows)} {why}" for (role, why), rows in faults.items()]
        message = f"In {source}, {'; '.join(causes)}."
        if every_row:
            raise ValueError(message)
        if len(left_out) == len(places):
            message += " No rows remain."
        else:
            message += f" That leaves out {len(left_out):,} of {len(places):,} rows."
        if any(role == "reference" for role, _ in faults):
            message += " For no references, give reference_column=None."
        if len(left_out) == len(places):
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    return {
        name: [cell for position, cell in enumerate(column) if position not in left_out]
        for name, column in cells.items()
    }
