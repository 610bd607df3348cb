"""What counts as one row, and how rows are split."""

import warnings

import pandas as pd
from pandas.api.types import is_list_like as is_list

from morl_lib.base.storage import digest
from morl_lib.data.table import OWN_COLUMNS, REFERENCE_LIST

MIN_ROWS = 8
MOST_LABELS = 20
MOST_HELD_OUT = {"validation": 256, "test": 1024}


def split(
    table: pd.DataFrame, name: str = "validation", balanced: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Hold out a quarter of the distinct inputs, the same for every seed.

    If `balanced`, and the references are a few labels, that is a quarter of each label's.
    """
    distinct = table["input"].drop_duplicates()
    if len(distinct) < MIN_ROWS:
        raise ValueError(
            f"Splitting off {name} rows takes {MIN_ROWS} distinct inputs, not {len(distinct)}. "
            f"Add more, or give `{name}` rows of their own."
        )
    count = min(len(distinct) // 4, MOST_HELD_OUT[name])
    if balanced and has_labels(table):
        labels = table["reference"][distinct.index].sample(frac=1, random_state=0)
        groups = labels.groupby(labels)
        # Rows are taken from each label at its own pace. Each gives one early, and keeps one.
        turn, size = groups.cumcount(), groups.transform("size")
        pace = ((turn + 0.5) / size).where(turn > 0, 0).where(turn < size - 1, 1)
        held_out = distinct[pace.sort_values(kind="stable").index[:count]]
    else:
        held_out = distinct.sample(count, random_state=0)
    return table[~table["input"].isin(held_out)], table.loc[held_out.index]


def has_labels(table: pd.DataFrame) -> bool:
    """Whether the references are a few texts that each serve several inputs."""
    if "reference" not in table:
        return False
    return 1 < table["reference"].nunique() <= min(MOST_LABELS, table["input"].nunique() / 4)


def warn_of_imbalance(train: pd.DataFrame, validation: pd.DataFrame) -> None:
    """If a label has under half of its share of the rows on either side."""
    if not has_labels(whole := pd.concat([train, validation])):
        return
    shares = whole["reference"].value_counts(normalize=True)
    for name, side in {"training": train, "validation": validation}.items():
        counts = side["reference"].value_counts().reindex(shares.index, fill_value=0)
        if scarce := counts[counts < shares * len(side) / 2].to_dict():
            warnings.warn(
                f"The split is not balanced: the {len(side)} {name} rows have too few of some "
                f"labels, {scarce}, so their scores can mislead. Give `validation` rows that "
                "hold every label, or use the learner `compose`, which splits label by label.",
                stacklevel=3,
            )


def references_of(table: pd.DataFrame) -> list[str] | list[list[str]] | None:
    """Each row's reference or, if the table has several for some row, each row's list."""
    if REFERENCE_LIST in table:
        return [[str(text) for text in texts] for texts in table[REFERENCE_LIST]]
    return table["reference"].tolist() if "reference" in table else None


def checksum(table: pd.DataFrame) -> str:
    """Covers every column but `row`. Saved runs hold these values, so they must not change."""
    parts = [table["input"].tolist(), references_of(table)]
    further = {
        name: [list(cell) if is_list(cell) else cell for cell in table[name].tolist()]
        for name in table
        if name not in OWN_COLUMNS
    }
    return digest(*parts, further) if further else digest(*parts)


def cross(prompts: list[str], table: pd.DataFrame) -> pd.DataFrame:
    """Every prompt with every input, prompt by prompt."""
    return pd.DataFrame({"prompt": prompts}).merge(table, how="cross")
