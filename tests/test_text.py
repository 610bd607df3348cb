import pandas as pd
import pytest

from morl_lib.runs.show.text import Table, quote, to_latex


@pytest.mark.parametrize(
    ("text", "shown"),
    [(" thou", "“ thou”"), ("a\nb", r"“a\nb”"), ("a\\nb", r"“a\\nb”"), ("=1", "“=1”"), ("", "“”")],
)
def test_quote_shows_every_character(text, shown):
    assert quote(text) == shown


def test_html_keeps_text_as_text():
    page = Table(pd.DataFrame({"<i>": ["<b>$x$ & " + "y" * 200]}), "<script>")._repr_html_()
    assert "&lt;b&gt;$x$ &amp; " + "y" * 200 in page
    assert not any(tag in page for tag in ("<i>", "<b>", "<script>"))
    assert "mathjax_ignore" in page


def test_latex_keeps_text_as_text():
    assert to_latex("$a_b$ & 5% #{x}") == r"\$a\_b\$ \& 5\% \#\{x\}"
    assert "U+FFFD" in to_latex("\ufffd")
    assert r"\input" not in to_latex(r"\input{x}")


def test_latex_numbers_a_table_once():
    table = Table(pd.DataFrame({"a": [1]}), "Style.", number=1)
    assert r"\caption{Style.}" in table.latex()
    assert str(table).startswith("Table 1. Style.")


def test_a_leading_combining_mark_is_spelt_out():
    assert quote("\u0652 e\u0301") == "“\\u0652 e\u0301”"


def test_latex_sets_numbers_to_the_right_and_takes_a_label_and_bold_cells():
    rows = pd.DataFrame({"method": ["a_b", "c"], "corpus BLEU": [1.0, 22.0]})
    latex = Table(rows, "", bold=[(1, 1)]).latex("style")
    assert r"\begin{tabular}{lr}" in latex
    assert r"c & \textbf{22.0} \\" in latex
    assert r"\shortstack[r]{{corpus}\\{BLEU}}" in latex
    assert r"\label{tab:style}" in latex


def test_a_long_run_with_no_space_can_break_in_latex():
    rows = pd.DataFrame({"method": ["a" * 20], "prompt": [quote("$_" + "b" * 20 + " ordinary")]})
    [row] = [line for line in Table(rows, "").latex().splitlines() if "ordinary" in line]
    assert row.count(r"\allowbreak{}") == 2
    assert row.replace(r"\allowbreak{}", "") == rf"{'a' * 20} & {to_latex(rows['prompt'][0])} \\"
