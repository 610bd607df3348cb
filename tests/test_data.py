"""Data as it is published or held in Python gives the table that a clean TSV would."""

import csv
import datetime
import gzip
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from datasets import ClassLabel, Dataset, DatasetDict
from openpyxl.styles.numbers import BUILTIN_FORMATS

from morl_lib.data import DataFile, as_table, data_file, files
from morl_lib.data.workbooks import by_value
from morl_lib.runs import limits
from morl_lib.runs.rows import REFERENCE_LIST, checksum, references_of
from morl_lib.runs.saving.storage import digest

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::ResourceWarning")

# More than ten, so that sorting the rows' numbers as text would show.
CLEAN = pd.DataFrame({"input": ["NA", "007", *"abcdefghij"], "reference": [*"klmnopqrstu", "é"]})
RECORDS = CLEAN.to_dict("records")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def rows(data, *names, **options):
    return as_table(data, *names, **options).drop(columns="row").to_numpy().tolist()


def workbook(*cells):
    book = openpyxl.Workbook()
    for row in cells:
        book.active.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


def save_stream(frame, name):
    Dataset.from_pandas(frame).save_to_disk("saved")
    next(Path("saved").glob("*.arrow")).rename(name)


def save_lines(frame, name):
    frame.to_json(name, orient="records", lines=True)


def save_zip(frame, name):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("rows.csv", frame.to_csv())


WRITERS = {
    **{f"a.csv{end}": pd.DataFrame.to_csv for end in ("", ".gz", ".bz2", ".xz", ".zip")},
    **dict.fromkeys(["a.jsonl", "a.ndjson", "a.jsonl.gz"], save_lines),
    **dict.fromkeys(["a.json", "a.json.gz"], pd.DataFrame.to_json),
    **dict.fromkeys(["a.feather", "a.arrow"], pd.DataFrame.to_feather),
    **dict.fromkeys(["a.parquet", "a.parquet.gzip"], pd.DataFrame.to_parquet),
    "a.txt": lambda frame, name: frame.to_csv(name, sep="\t", index=False),
    "commas.txt": lambda frame, name: frame.to_csv(name, index=False),
    "a.xlsx": pd.DataFrame.to_excel,
    "a.zip": save_zip,
    "stream.arrow": save_stream,
    "dataset": lambda frame, name: Dataset.from_pandas(frame).save_to_disk(name),
    "splits": lambda frame, name: DatasetDict(a=Dataset.from_pandas(frame)).save_to_disk(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_reads_from_the_home_folder_and_has_the_limit(name, tmp_path, monkeypatch):
    WRITERS[name](CLEAN, name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(limits, "ROWS", 12)
    assert as_table(f"~/{name}").equals(as_table(CLEAN))
    monkeypatch.setattr(limits, "ROWS", 11)
    with pytest.raises(ValueError, match="the limit is 11"):
        as_table(name)


@pytest.mark.parametrize(("name", "line"), [("a.csv", "input"), ("a.jsonl", "1"), ("a.de", "a")])
def test_a_long_file_is_refused_before_its_end_is_read(name, line, monkeypatch):
    Path(name).write_bytes(f"{line}\n".encode() + b"1\n" * 50_000 + b"\xff")
    monkeypatch.setattr(limits, "ROWS", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        as_table(name)


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_long_json_is_refused_before_it_is_parsed(name, monkeypatch):
    text = ("[" + '{"Input": "a"},\n' * 101 + "not JSON").encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    monkeypatch.setattr(limits, "ROWS", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        as_table(name)
    monkeypatch.setattr(files, "MOST_AT_ONCE", 50)
    with pytest.raises(ValueError, match="limit of 50 characters for JSON"):
        as_table(name)
    monkeypatch.setattr(data_file, "MOST_AT_ONCE", 50)
    with pytest.raises(ValueError, match="line 2 exceeds the limit of 50"):
        as_table(write("a.txt", "a\n" + "b" * 60))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.to_json(),
        CLEAN.to_json(orient="records"),
        json.dumps({"version": 2, "tags": ["a"], **CLEAN.to_dict("list")}),
    ],
)
def test_json_of_rows_or_of_columns(text):
    assert as_table(write("a.json", text)).equals(as_table(CLEAN))


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.json", CLEAN.to_json(orient="index"), {"orient": "index"}),
        ("a.json", CLEAN.to_json(orient="split"), {"orient": "split"}),
        ("a.json", CLEAN.to_json(orient="table"), {"field": "data"}),
        ("a.json", json.dumps({"data": CLEAN.to_dict("list")}), {"field": "data"}),
        ("a.json", json.dumps({"a": dict(enumerate(RECORDS))}), {"field": "a", "orient": "index"}),
        ("a.json", CLEAN.to_json(orient="records", lines=True), {"format": "jsonl"}),
        ("a.jsonl", CLEAN.to_json(orient="records"), {"format": "json"}),
        ("a.jsonl", CLEAN.to_json(orient="records", indent=2), {"format": "json"}),
        ("a.dat", CLEAN.to_csv(), {"format": "csv"}),
    ],
)
def test_another_layout_takes_the_option_that_the_error_names(name, text, options):
    with pytest.raises(ValueError, match=".*".join(rf"\b{option}=" for option in options)):
        as_table(write(name, text))
    assert as_table(DataFile(name, **options)).equals(as_table(CLEAN))


def test_json_of_one_row_or_of_strings():
    assert rows(write("a.json", '{"input": "a", "reference": ["b"]}')) == [["a", "b"]]
    assert rows(write("a.json", '["a", 1.50]')) == [["a"], ["1.50"]]


def test_splits_are_not_guessed_between():
    splits = {"train": [{"input": "a"}], "test": [{"input": "b"}]}
    write("a.json", json.dumps(splits))
    datasets = DatasetDict({name: Dataset.from_list(part) for name, part in splits.items()})
    datasets.save_to_disk("saved")
    for data, way_out in [("a.json", "field="), ("saved", "split="), (datasets, r"data\['train")]:
        with pytest.raises(ValueError, match=rf"\['train', 'test'\].*{way_out}"):
            as_table(data)
    assert rows(DataFile("a.json", field="test")) == [["b"]]
    assert rows(DataFile("saved", split="test")) == [["b"]]
    with pytest.raises(ValueError, match="`split` does not apply"):
        as_table(DataFile("a.json", split="test"))


def test_containers():
    dataset = Dataset.from_pandas(CLEAN)
    for data in (
        CLEAN.to_dict(),
        CLEAN.to_dict("series"),
        CLEAN.to_records(),
        CLEAN.assign(columns="a", data=[["b"]] * 12, by=[{"role": "c"}] * 12).to_dict("list"),
        DatasetDict(train=dataset),
        dataset.to_iterable_dataset(),
        {"input": dataset["input"], "reference": iter(CLEAN["reference"])},
    ):
        assert as_table(data).equals(as_table(CLEAN))
    texts = np.array(["a", "b"])
    for data in (texts, texts[:, None], pd.Series(texts, [5, 3], name="text")):
        assert rows(data) == [["a"], ["b"]]
    assert rows(CLEAN.to_numpy(), 1, 0)[0] == ["k", "NA"]


@pytest.mark.parametrize(
    ("labels", "texts"),
    [
        (pd.Series([0, 1]), ["0", "1"]),
        (pd.Series([0.0, 1.0]), ["0", "1"]),
        (pd.Series([0.1, 1.0], dtype="float32"), ["0.1", "1.0"]),
        (pd.Series([True, False]), ["True", "False"]),
        (pd.Series([0, 1], dtype="category"), ["0", "1"]),
        (pd.Series([0, 1], dtype="Int8"), ["0", "1"]),
        (pd.Series(pd.to_datetime(["2024-01-02", "2024-03-04"])), ["2024-01-02", "2024-03-04"]),
    ],
)
def test_labels_become_text(labels, texts):
    frame = pd.DataFrame({"input": labels, "reference": labels, "more": labels})
    frame.to_parquet("a.parquet")
    for data in (frame, "a.parquet", Dataset.from_pandas(frame)):
        assert rows(data, columns=["more"]) == [[text] * 3 for text in texts]
    assert rows(labels) == [[text] for text in texts]


def test_a_class_label_is_its_number():
    dataset = Dataset.from_dict({"input": ["a", "b", "c"], "label": [1, None, 0]})
    dataset = dataset.cast_column("label", ClassLabel(names=["bad", "good"]))
    with pytest.warns(UserWarning, match="reference in row 1 is missing"):
        assert rows(dataset, "input", "label") == [["a", "1"], ["c", "0"]]


def test_a_nested_column_goes_by_a_dotted_name():
    dataset = Dataset.from_list([{"translation": {"de": "ja", "en": "yes"}}])
    assert rows(dataset, "translation.de", "translation.en") == [["ja", "yes"]]
    with pytest.raises(ValueError, match=r"columns are \['translation.de', 'translation.en'\]"):
        as_table(dataset)


@pytest.mark.parametrize("name", ["sentiment.test.0", "train.de", "inputs", "train.de.gz"])
def test_a_corpus_file_is_one_input_a_line(name):
    text = b'Input, then "output"\n\nreview\n'
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    for column in ("input", "review"):
        assert rows(name, column) == [['Input, then "output"'], ["review"]]


def test_a_text_file_with_a_header_is_a_table():
    write("a.txt", 'Title\t\nid\tReview\n1\t"Good, ""very"""\n')
    assert rows("a.txt", "review") == [['Good, "very"']]
    assert rows(write("b.txt", "review\nGood, very\n"), "review") == [["Good, very"]]
    with pytest.raises(ValueError, match=r"looks like a table.*input_column"):
        as_table(write("c.txt", "id\treview\n1\tGood\n"), "reveiw")


@pytest.mark.parametrize("name", ["absent.csv", "absent.de", "~nobody here", "a text " * 99])
def test_a_missing_file_is_named(name):
    with pytest.raises(FileNotFoundError, match=f"no file '{name[:12]}.*put them in a list"):
        as_table(name)


def test_a_folder_must_come_from_datasets(tmp_path):
    with pytest.raises(ValueError, match=r"is a folder.*save_to_disk"):
        as_table(tmp_path)


def test_several_references():
    data = {"input": [*"abc"], "reference": [["x", " ", "y"], ["z"], ["w", None]]}
    table = as_table(data)
    assert table["reference"].tolist() == ["x", "z", "w"]
    table.to_parquet("a.parquet")
    for again in (table, pd.read_parquet("a.parquet"), Dataset.from_dict(data), "a.parquet"):
        assert as_table(again).equals(table)
    assert references_of(pd.read_parquet("a.parquet")) == [["x", "y"], ["z"], ["w"]]
    assert rows(table[1:]) == [["b", "z", ["z"]], ["c", "w", ["w"]]]
    assert references_of(as_table(table.assign(reference="v"))) == [["v"]] * 3
    assert list(as_table(table, reference_column=None)) == ["row", "input"]
    assert REFERENCE_LIST not in as_table({"input": ["a"], "reference": [["x"]]})


def test_a_dict_as_a_reference_is_its_json_text():
    dicts = [{"to": "é", "n": 1, "of": [{"a": 0.5}, {"b": True}]}, {"to": "007"}]
    texts = ['{"to": "é", "n": 1, "of": [{"a": 0.5}, {"b": true}]}', '{"to": "007"}']
    for references, wanted in [(dicts, texts), ([dicts, dicts[1:]], [texts, texts[1:]])]:
        columns = {"input": ["a", "b"], "reference": references}
        frame = pd.DataFrame(columns)
        frame.to_parquet("a.parquet")
        records = frame.to_dict("records")
        dataset = Dataset.from_dict(columns)
        for data in (
            columns,
            frame,
            records,
            write("a.json", json.dumps(records)),
            write("a.jsonl", "\n".join(map(json.dumps, records))),
            "a.parquet",
            pa.table(columns),
            pd.read_parquet("a.parquet", dtype_backend="pyarrow"),
            dataset,
            dataset.select([1, 0]).select([1, 0]),
            dataset.to_iterable_dataset(),
            {"input": dataset["input"], "reference": dataset["reference"]},
        ):
            assert references_of(as_table(data)) == wanted
    given = {"b": None, "a": np.arange(2)}
    assert rows([{"input": "a", "reference": given}]) == [["a", '{"b": null, "a": [0, 1]}']]


def test_further_columns():
    data = {"text": ["a", "b"], "Topic": [None, 3], "options": [["x", ""], [1]], "row": [7, 8]}
    table = as_table(data, "text", columns=["topic", "options"])
    assert table.to_dict("list") == {
        "row": [0, 1],
        "input": ["a", "b"],
        "topic": ["", "3"],
        "options": [["x", ""], ["1"]],
    }
    assert as_table(table, columns=["input", "topic", "options"]).equals(table)
    with pytest.raises(ValueError, match=r"no column 'tone'.*\['text', 'Topic', 'options', 'row'"):
        as_table(data, "text", columns=["tone"])
    with pytest.raises(ValueError, match="cannot be named 'row'"):
        as_table(data, "text", columns=["row"])


def test_a_further_column_may_hold_objects():
    cells = {"user": {"age": 3, "tags": ["é"]}, "tools": [{"cost": 1.5}], "grid": [[1, 2], [3]]}
    records = [{"input": "a"} | cells]
    pd.DataFrame(records).to_parquet("a.parquet")
    for data in (records, write("a.jsonl", json.dumps(records[0])), "a.parquet"):
        table = as_table(data, columns=list(cells))
        assert table[list(cells)].to_dict("records") == [cells]
        assert as_table(table, columns=list(cells)).equals(table)


def test_the_checksum_covers_all_but_row_and_keeps_its_values():
    assert checksum(as_table(["a"])) == digest(["a"], None)
    plain = as_table({"input": ["a"], "reference": ["x"]})
    assert checksum(plain) == checksum(plain.assign(row=9)) == digest(["a"], ["x"])
    tables = [plain, plain.assign(topic="s"), plain.assign(topic="t"), plain.assign(tone=[["t"]])]
    tables += [as_table({"input": ["a"], "reference": [["x", other]]}) for other in "yz"]
    assert len(set(map(checksum, tables))) == len(tables)
    for table in tables:
        table.to_parquet("a.parquet")
        assert checksum(pd.read_parquet("a.parquet")) == checksum(table)


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_chats():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for content in ("a\nb", parts):
        records = [{"messages": chat(("user", content), ("assistant", content))}]
        write("a.jsonl", json.dumps(records[0]))
        write("a.json", json.dumps(records[0]))
        for data in ("a.jsonl", "a.json", pd.DataFrame(records), Dataset.from_list(records)):
            assert rows(data) == rows(data, "messages") == [["a\nb", "a\nb"]]
    mixed = [{"messages": chat(("user", parts), ("assistant", "c"))}]
    assert rows(Dataset.from_list(mixed, on_mixed_types="use_json")) == [["a\nb", "c"]]
    assert rows([{"messages": chat(("user", "a"))}]) == [["a"]]
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    assert rows([{"conversations": turns}]) == [["a", "b"]]
    pair = {"prompt": chat(("user", "a")), "completion": chat(("assistant", "b"))}
    assert rows([pair], "prompt", "completion") == [["a", "b"]]


def test_what_a_chat_holds_besides_one_exchange_is_reported():
    exchange = chat(("user", "a"), ("assistant", "b"))
    data = {"messages": [exchange, chat(("system", "Be brief.")) + exchange]}
    with pytest.warns(UserWarning, match="system turn in row 1 is not part of the input"):
        assert rows(data) == [["a", "b"]] * 2
    assert rows(data, columns=["system"]) == [["a", "b", ""], ["a", "b", "Be brief."]]
    picture = chat(("user", [{"type": "image"}]), ("assistant", "b"))
    with pytest.warns(UserWarning, match="row 1 is a chat, but not one.*row 2 has a part"):
        assert rows({"messages": [exchange, exchange * 2, picture]}) == [["a", "b"]]
    with pytest.warns(UserWarning, match="input in row 1 is missing"):
        assert rows({"messages": [exchange, [{"role": "user"}, exchange[1]]]}) == [["a", "b"]]


def test_parallel_files_stay_aligned():
    source, target = write("a.de", "eins\n\n\nvier\n\n"), write("a.en", "one\n\nthree\nfour")
    for data in (
        DataFile(source, references=target),
        {"input": Path(source), "reference": Path(target)},
    ):
        with pytest.warns(UserWarning, match="input in line 3 is empty"):
            assert rows(data) == [["eins", "one"], ["vier", "four"]]
    several = DataFile(target, references=[target, write("b.en", "1\n\n\n4\n")])
    assert references_of(as_table(several, "a", "b")) == [["one", "1"], ["three"], ["four", "4"]]
    with pytest.raises(ValueError, match=r"a\.de has 5 and c\.en has 2"):
        as_table(DataFile(source, references=write("c.en", "one\nfour\n")))


def test_a_list_of_files_is_not_taken_for_texts():
    for names in (["source.txt", "target.txt"], [write("a.de", "ja"), write("a.en", "yes")]):
        with pytest.warns(UserWarning, match="inputs are the names.*references="):
            as_table(names)
        with pytest.raises(ValueError, match=r"list of files.*references="):
            as_table([Path(name) for name in names])
    assert len(as_table(["Open notes.txt", "a.txt"])) == 2


def test_beside_resolves_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file = DataFile("a.de", references=["~/a.en", "b.en"]).beside("~/task")
    assert file.path == tmp_path / "task/a.de"
    assert file.references == (tmp_path / "a.en", tmp_path / "task/b.en")
    assert DataFile.model_validate(file.model_dump(mode="json")) == file
    assert DataFile("a.de", references="a.en").beside("b").references == tmp_path / "b/a.en"


@pytest.mark.parametrize(
    ("data", "place"),
    [
        (("a.csv", 'id,input\n1,"a"\n\n2,\n3,b\n'), "line 4 is empty"),
        (("a.jsonl", '"a"\n\n{"input": null}\n"b"'), "line 3 is missing"),
        (("a.json", '[{"input": "a"}, {}, {"input": "b"}]'), "row 1 is missing"),
        (["a", " ", "b"], "row 1 is empty"),
        (pd.Series(["a", pd.NA, "b"], dtype="string"), "row 1 is missing"),
    ],
)
def test_a_row_with_no_input_is_left_out(data, place):
    with pytest.warns(UserWarning, match=f"input in {place}. That leaves out 1 of 3 rows"):
        table = as_table(write(*data) if isinstance(data, tuple) else data)
    assert table.equals(as_table(["a", "b"]))


def test_a_row_with_no_reference_is_left_out():
    data = {"input": [*"abcd"], "reference": ["x", "", [], None]}
    with pytest.warns(UserWarning, match="row 1, row 2 is empty.*row 3 is missing.*column=None"):
        assert rows(data) == [["a", "x"]]


def test_errors_and_formulas_in_a_workbook_are_named():
    book = workbook(["input"], ["a"], ["#N/A"], [], ["b"], ["=A2"])
    with pytest.warns(UserWarning, match="row 3 holds an error.*row 6 is a formula.*2 of 4"):
        assert rows(book) == [["a"], ["b"]]
    header = [None, "input", "reference", "topic"]
    book = workbook([], header, [None, "a", "#REF!", "s"], [None, "b", "x", "=1"], [None, *"cyt"])
    assert rows(book, reference_column=None) == [["a"], ["b"], ["c"]]
    with pytest.warns(UserWarning, match="reference in row 3 holds an.*'topic' in row 4 is a form"):
        assert rows(book, columns=["topic"]) == [["c", "y", "t"]]


DAY = datetime.datetime(2024, 3, 4)
SHOWN = [  # a value, its format, and what a spreadsheet then saves as CSV
    (DAY, "yyyy-mm-dd", "2024-03-04"),
    (DAY, "dd.mm.yyyy", "04.03.2024"),
    (DAY, "mm-dd-yy", "3/4/2024"),
    (DAY, "[$-409]mmmm d, yyyy;@", "March 4, 2024"),
    (DAY.replace(hour=15, minute=6), "yyyy-mm-dd hh:mm", "2024-03-04 15:06"),
    (datetime.time(15, 6), "h:mm AM/PM", "3:06 PM"),
    (1.25, "[h]:mm", "30:00"),
    (0.15, "0%", "15%"),
    (2134, "00000", "02134"),
    (12.5, "0.00", "12.50"),
    (2.675, "0.00", "2.68"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, "#,##0.00;[Red](#,##0.00)", "(1,234.50)"),
    (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (1.0, "General", "1"),
    (0.1 + 0.2, "General", "0.3"),
    (0.00001, "General", "0.00001"),
    (12345678901234, "General", "12345678901234"),
    (True, "General", "TRUE"),
    (" 007 ", "0.00", "007"),
    (-0.001, "0.00", "0.00"),
    (-1234567.891, '#,##0.0,"K"', "-1,234.6K"),
    (0, '0.0;-0.0;"none"', "none"),
    (1234.5, BUILTIN_FORMATS[44], "$1,234.50"),
    (-1234.5, BUILTIN_FORMATS[42], "$(1,235)"),
    (0.5, "0.0#", "0.5"),
    (3.5, 'General" kg"', "3.5 kg"),
    (999.996, "0.00E+00", "1.00E+03"),
    (0.00001, "##0.0E+0", "10.0E-6"),
    (21340042, "00000-0000", "02134-0042"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (DAY, "[$-407]dddd, d. mmmm yyyy", "Montag, 4. März 2024"),
    (DAY, "DDD D-MMM-YY h:mm AM/PM", "Mon 4-Mar-24 12:00 AM"),
    (datetime.time(0, 5, 9), "mm:ss.0", "05:09.0"),
    (-0.5, "[h]:mm:ss", "-12:00:00"),
    (1.25, "# ?/?", "1.25"),  # a fraction is not shown
]


@pytest.mark.parametrize("format", [None, "excel"])
def test_the_cells_of_a_workbook_are_read_as_they_are_shown(format):
    book = openpyxl.load_workbook(workbook(["input"], [" a_x000D_b "]))
    for row, (value, code, _) in enumerate(SHOWN, 3):
        book.active.cell(row, 1, value).number_format = code
    book.create_sheet("empty")
    book.save("book.xlsx")
    texts = as_table(DataFile("book.xlsx", format=format))["input"].tolist()
    assert texts == ["a\rb", *(text for _, _, text in SHOWN)]


def test_the_cells_of_an_xls_file_are_read_as_they_are_shown():
    book = xlwt.Workbook()
    sheet = book.add_sheet("rows")
    sheet.write(0, 0, "input")
    for row, (value, code, _) in enumerate(SHOWN, 1):
        sheet.write(row, 0, value, xlwt.easyxf(num_format_str=code))
    sheet.row(len(SHOWN) + 1).set_cell_error(0, "#REF!")
    book.save("book.xls")
    with pytest.warns(UserWarning, match="holds an error"):
        assert rows("book.xls") == [[text] for _, _, text in SHOWN]


@pytest.mark.parametrize("format", [None, "excel"])
def test_cells_can_be_read_by_value_for_stored_runs(format):
    book = DataFile(workbook(["input"], [1.0], [True], [DAY]), format=format)
    assert by_value(lambda: rows(book)) == [["1"], ["True"], ["2024-03-04 00:00:00"]]
    assert rows(book)[1] == ["TRUE"]


def test_the_cells_of_an_ods_file_are_read_as_they_are_shown():
    content = """<document xmlns="urn:table" xmlns:calc="urn:calc"><spreadsheet><table name="a">
    <table-row><table-cell><p>input</p></table-cell><table-cell><p>reference</p></table-cell>
      <table-cell number-columns-repeated="16382"/></table-row>
    <table-row number-rows-repeated="2">
      <table-cell number-columns-repeated="2" value="0.15"><p>15%</p></table-cell></table-row>
    <table-row><table-cell><annotation><p>note</p></annotation>
        <p>a<s c="2"/><span>b</span>c</p><p>d</p></table-cell>
      <table-cell date-value="2024-03-04T00:00:00"><p>Mon Mar  4 00:00:00 2024</p></table-cell>
    </table-row>
    <table-row><table-cell value-type="string" calc:value-type="error"><p>#N/A</p></table-cell>
    </table-row></table></spreadsheet></document>"""
    with zipfile.ZipFile("book.ods", "w") as archive:
        archive.writestr("content.xml", content)
    with pytest.warns(UserWarning, match="input in row 5 holds an error"):
        assert rows("book.ods") == [["15%", "15%"], ["15%", "15%"], ["a  bc\nd", "2024-03-04"]]


def test_a_workbook_that_openpyxl_refuses_is_read_without_its_formats():
    with (
        zipfile.ZipFile(workbook(["input"], [1.0], ["#N/A"], [DAY])) as old,
        zipfile.ZipFile("a.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"gray125", b"unknown"))
    with pytest.raises(ValueError, match="format='excel'"):
        as_table("a.xlsx")
    with pytest.warns(UserWarning, match="row 3 holds an error"):
        assert rows(DataFile("a.xlsx", format="excel")) == [["1"], ["2024-03-04"]]


def test_a_formula_reads_as_its_saved_result():
    with (
        zipfile.ZipFile(workbook(["input"], ["=1+1"])) as old,
        zipfile.ZipFile("a.xlsx", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", old.read(name)))
    assert rows("a.xlsx") == [["2"]]


def test_a_cell_far_from_the_table_changes_nothing():
    book = openpyxl.load_workbook(workbook(["input"], ["a"], ["b"]))
    book.active["XFD1048576"] = "stray"
    book.save("book.xlsx")
    assert rows("book.xlsx") == [["a"], ["b"]]


def test_a_workbook_needs_a_header_or_names():
    book = workbook(["word", "kind"], ["keyboard", "input"], ["screen", "output"])
    with pytest.raises(ValueError, match="no column 'input'"):
        as_table(book)
    named = DataFile(book, names=["input", "reference"], header_row=1)
    assert rows(named) == [["keyboard", "input"], ["screen", "output"]]


def test_two_stray_quotes_do_not_join_rows_unremarked():
    text = 'input\n"Great\nfine\n15"\n'
    with pytest.raises(ValueError, match=r"join rows at line 2.*quotes=False.*quotes=True"):
        as_table(write("a.tsv", text))
    assert rows(DataFile("a.tsv", quotes=False)) == [['"Great'], ["fine"], ['15"']]
    assert rows(DataFile("a.tsv", quotes=True)) == [["Great\nfine\n15"]]
    assert rows(write("a.tsv", text + '"a ""b"""\n')) == [["Great\nfine\n15"], ['a "b"']]
    for content in (text, 'id,input\n1,"Great\n2,fine\n3,15"\n'):
        with pytest.warns(UserWarning, match="join rows at line 2"):
            assert len(as_table(write("a.csv", content))) == 1
    assert rows(write("a.csv", 'id,input\n1,"two\nlines"\n')) == [["two\nlines"]]


def test_a_huge_cell_matters_only_where_it_is_used():
    before = csv.field_size_limit()
    write("a.csv", f"page,input\n{'x' * 200_000},a\n")
    assert rows("a.csv") == [["a"]]
    with pytest.raises(ValueError, match="line 2 has 200,000 characters"):
        as_table("a.csv", "page")
    with pytest.raises(ValueError, match="stray quote"):
        as_table(write("a.csv", 'input\n"a\n'))
    assert csv.field_size_limit() == before < 200_000
