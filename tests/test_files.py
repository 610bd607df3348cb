"""Files as people save them give the inputs of a clean one, or a message that settles it."""

import csv
import io
import json

import pandas as pd
import pytest
from datasets import Dataset
from toys import echo, has

from morl_lib import DataFile, score
from morl_lib.data import as_table
from morl_lib.runs import limits

INPUTS = ["NA", "007", "Yes, and; or | no", 'She said "hi"', "two\nlines", "café \u2028 🙂", "null"]
CLEAN = pd.DataFrame({"input": INPUTS, "reference": INPUTS[::-1]})


def written(separator=",", header=("input", "reference"), **options):
    text = io.StringIO()
    rows = [header, *CLEAN.to_numpy()[:, : len(header)]]
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", columns=(), **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return as_table(DataFile(tmp_path / name, **options), *columns).drop(columns="row")

    return read


SAVED = {
    "clean": written(),
    "semicolons": written(";"),
    "tabs": written("\t"),
    "bars": written("|"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + written(),
    "windows": written().replace("\n", "\r\n"),
    "old mac": written().replace("\n", "\r"),
    "header case": written(header=["Input ", " REFERENCE"]),
    "empty rows": "\n" + written().replace("\n007", "\n\n,\n  \n007") + ",\n\n",
    "title": 'Reviews, "draft\n\n' + written(";"),
    "wide title": "Exported,2024-01-02\n" + written(),
    "line break in the header": CLEAN.assign(**{"a\nb": ""}).to_csv(index=False),
    "separator line": "sep=;\n" + written(";"),
    "joined files": written().replace("\n007", "\n\ufeffInput,Reference\n007"),
    "pandas index": CLEAN.to_csv(),
    "empty columns": CLEAN.assign(a="", b="").to_csv(index=False, header=[*CLEAN, "", ""]),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_like_a_clean_one(read, how):
    assert read(SAVED[how]).equals(CLEAN)


@pytest.mark.parametrize("separator", ",;\t")
def test_one_column_has_no_separator(read, separator):
    assert read(written(separator, ["input"])).equals(CLEAN[["input"]])


def test_other_formats_and_containers_give_the_same_table(read, tmp_path):
    records = CLEAN.rename(columns=str.title).to_dict("records")
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    assert read("\ufeff" + lines, "data.JSONL").equals(CLEAN)
    assert read(CLEAN.to_parquet(), "data.parquet").equals(CLEAN)
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="about")
        CLEAN.rename(columns=str.upper).to_excel(book, startrow=2, startcol=1, sheet_name="rows")
        book.sheets["rows"]["A1"] = "A title"
    for data in (
        tmp_path / "book.xlsx",
        records,
        Dataset.from_pandas(CLEAN),
        CLEAN.set_axis(INPUTS),
    ):
        assert as_table(data).drop(columns="row").equals(CLEAN)


def test_numbers_stay_as_they_were_typed(read):
    assert read('{"input": 1.50}\n{"input": 7}\n"a"', "a.jsonl")["input"].tolist() == [
        "1.50",
        "7",
        "a",
    ]


def test_plain_text_is_one_input_a_line(read):
    table = read('\ufeffinput\r\n\r\n"a", b\r\nNA\r\nc\u2028d\r\n', "data.txt")
    assert table["input"].tolist() == ["input", '"a", b', "NA", "c\u2028d"]
    assert read("n\tinput\n1\ta\n", "data.txt", separator="\t")["input"].tolist() == ["a"]


def test_prose_that_starts_with_the_name_of_the_column_is_no_table(read):
    lines = ["Input, please.", "Yes, sir.", "Well, I never."]
    assert read("\n".join(lines), "data.txt")["input"].tolist() == lines


@pytest.mark.parametrize("title", ["Reviews\n\n", "Reviews\nMay 2024\n\n"])
def test_one_column_may_have_a_title(read, title):
    assert read(title + "input\na, b\n")["input"].tolist() == ["a, b"]


def test_text_that_looks_like_a_table_is_refused(read):
    text = "good film\tpos\nso so\t\nbad film\tneg"
    with pytest.raises(ValueError, match=r"looks like a table.*names=.*format='lines'"):
        read(text, "data.txt")
    table = read(text, "data.txt", names=["input", "label"])
    assert table["input"].tolist() == ["good film", "so so", "bad film"]
    assert read(text, "data.txt", format="lines")["input"][0] == "good film\tpos"
    with pytest.raises(ValueError, match=r"looks like a table.*separator=','"):
        read("id,input\n1,a\n", "data.txt")


def test_names_stand_in_for_a_header(read):
    names = ["input", "reference"]
    wanted = [["dull film", "no"], ["fine film", "yes"]]
    with pytest.raises(ValueError, match=r"names=\['input', 'reference'\]"):
        read("dull film,no\nfine film,yes")
    assert read("dull film,no\nfine film,yes", names=names).to_numpy().tolist() == wanted
    with pytest.raises(ValueError, match=r"fewer cells than names at line 1.*separator="):
        read("dull film;no\nfine film;yes", names=names)
    table = read("dull film;no\nfine film;yes", names=names, separator=";")
    assert table.to_numpy().tolist() == wanted


@pytest.mark.parametrize(
    ("content", "option", "inputs"),
    [
        ("input\ncafé".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("input\ncafé".encode("utf-16"), {"encoding": "utf-16"}, ["café"]),
        ("input\ncafe".encode("utf-16-le"), {"encoding": "utf-16-le"}, ["cafe"]),
        ('input\n"Go\nStop\n', {"quotes": False}, ['"Go', "Stop"]),
        ('input\tn\n"Go\t1\nStop"\t2\n', {"quotes": False}, ['"Go', 'Stop"']),
        ("Input\nid,input\n1,Go\n", {"header_row": 2}, ["Go"]),
        ('input|n\n"Go|1\nStop"|2\n', {"quotes": False}, ['"Go', 'Stop"']),
        ('input\tn\n"a"\t1\n"Go," b\t2\n', {"quotes": False}, ['"a"', '"Go," b']),
        ("Type,Input\n\nid,input\n1,Go\n", {"header_row": 3}, ["Go"]),
        ('input\tn\n"Go," he said\t1\n', {"quotes": False}, ['"Go," he said']),
        ("By,Anna\nid,input\n1,Go\n", {"header_row": 2}, ["Go"]),
        ("Go\nStop\n", {"format": "lines"}, ["Go", "Stop"]),
        ("id:input\n1:Go\n", {"separator": ":"}, ["Go"]),
    ],
)
def test_an_unclear_file_names_the_argument_that_settles_it(read, content, option, inputs):
    with pytest.raises(ValueError, match=rf"data\.csv.*\b{next(iter(option))}[=`]"):
        read(content)
    assert read(content, **option)["input"].tolist() == inputs


def test_two_sheets_of_inputs_are_not_guessed_between(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        for name in ("old", "new"):
            pd.DataFrame({"input": [name]}).to_excel(book, sheet_name=name)
    with pytest.raises(ValueError, match=r"\['old', 'new'\].*sheet="):
        as_table(tmp_path / "book.xlsx")
    assert as_table(DataFile(tmp_path / "book.xlsx", sheet="new"))["input"].tolist() == ["new"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "review,stars\nGood,5\n",
            r"no header with a column 'input'.*review.*input_column",
        ),
        ("a.csv", "word,kind\nmouse,device\nkeyboard,input\nscreen,output", "no column 'input'"),
        ("a.csv", "word;kind\n\nkeyboard;input\nscreen;output", "no column 'input'"),
        ("a.csv", "word\nmouse\ninput\nscreen", "no column 'input'"),
        ("a.txt", "word\tkind\nkeyboard\tinput\nscreen\toutput", "no column 'input'"),
        ("a.jsonl", '"a"\n{"input": "\\ud83d"}', "input in line 2 holds .*half of a character"),
        ("a.jsonl", '{"input": "a", "reference": {"\\ud83d": 1}}', "reference in line 1 holds"),
        ("a.csv", "", "no header"),
        ("a.csv", "input\n\n", "no rows"),
        ("a.csv", "id,input\n1,a\n2,b, c\n", "Line 3 .* more cells"),
        ("a.csv", "id,input\n1,\n2,\n", "input in line 2, line 3 is empty. No rows remain"),
        ("a.csv", "input,note\na,\nGood, but slow,\n", "Line 3 .* more cells"),
        ("a.csv", "input,input\na,b\n", "more than one column 'input'"),
        ("a.csv", "input,reference\na,\n", "reference in line 2 is empty.*reference_column=None"),
        ("a.jsonl", '{"input": "a"}\n{"input": \n', "Line 2 .* JSON"),
        ("a.jsonl", '{"input": ["a"]}\n', r"line 1 is \['a'\], not text"),
        ("a.xlsx", "input\na\n", r"Cannot open .*a\.xlsx"),
        ("a.json", '[{"input": "a"},\n{"input": }]', r"Line 2 of .*a\.json is not JSON"),
        ("a.json", "[]", "no rows"),
        ("a.json", "{}", "no rows"),
        ("a.json", '{"rows": [{"text": "a"}]}', r"no column 'input'.*\['rows'\].*field="),
        ("a.json", '{"text": {"0": "a"}}', r"no column 'input'.*\['text'\]"),
        ("a.json", '{"input": ["a", "b"], "reference": ["c"]}', "columns differ in length"),
        ("a.csv.gz", "input\na\n", r"Cannot open .*a\.csv\.gz"),
        ("a.csv.xz", "input\na\n", r"Cannot open .*a\.csv\.xz"),
        ("a.zip", "input\na\n", r"Cannot open .*a\.zip"),
        ("a.parquet", "input\na\n", r"Cannot open .*a\.parquet"),
        ("a.arrow", "input\na\n", r"Cannot open .*a\.arrow"),
        ("a.xml", "<input>a</input>", r"suffix .* is none of \.csv"),
        ("a.docx", "input\na\n", r"suffix .* is none of \.csv"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_columns_go_by_the_names_given(tmp_path):
    (path := tmp_path / "data.csv").write_text("German,English,reference\nja,yes,\n")
    seen = []
    options = {"model": echo, "rewards": {"r": lambda *texts: seen.append(texts) or [1]}}
    for column in ("english", None):
        score([""], str(path), **options, input_column="german", reference_column=column, samples=1)
    assert seen == [(["ja"], ["ja"], ["yes"]), (["ja"], ["ja"], None)]
    with pytest.raises(ValueError, match=r"no column 'French'.*reference_column"):
        as_table(path, "german", "French")


def test_sizes_beyond_the_limits_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="row 1 has 100,001 characters; the limit is 100,000"):
        as_table(["a", "b" * 100_001])
    with pytest.raises(ValueError, match="9 rewards exceed the limit of 8"):
        score([""], ["a"], model=echo, rewards={str(i): has() for i in range(9)})
    monkeypatch.setattr(limits, "ROWS", 10)
    with pytest.raises(ValueError, match="the limit is 10"):
        as_table(iter(lambda: "without end", None))
