"""The comparison with other optimisers: its tables, and the figures that the docs quote."""

import no_model
import pandas as pd
import peers_report
import pytest
from conftest import ROOT


@pytest.fixture(scope="module")
def rows():
    return pd.read_parquet(ROOT / "outputs/published/peers/rows.parquet")


def test_the_docs_quote_the_committed_scores(rows):
    assert set(rows.groupby(["task", "way", "seed"]).size()) == {100}
    assert len(rows) == 100 * len(peers_report.TASKS) * len(peers_report.NAMES) * 3
    scores = peers_report.markdown(peers_report.scores_table(rows))
    gains = peers_report.markdown(peers_report.gains_table(rows))
    assert scores in (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"{scores}\n\n{gains}" in (ROOT / "docs/measurements.md").read_text(encoding="utf-8")


def test_no_optimiser_spent_more_than_its_budget():
    assert pd.read_csv(ROOT / "outputs/published/peers/scores.csv")["spent"].max() <= 1000


def test_a_missing_run_is_never_averaged_away(rows):
    some = rows.query("task == 'bookings' and way != 'opik' and not (way == 'capo' and seed == 1)")
    column = peers_report.TASKS["bookings"]
    assert peers_report.scores_table(some)[column]["CAPO, adapted"] == "unfinished"
    gains = peers_report.gains_table(some)[column]
    assert [bool(gain) for gain in gains] == [True, False, False, True, True]


def test_the_rules_that_need_no_model():
    assert no_model.spell(None, ["cat"]) == ["c a t"]
    assert no_model.words_by_letter(None, ["The cat took it. [t]"]) == ["the took"]
