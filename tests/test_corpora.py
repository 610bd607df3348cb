import http.server
import threading
from functools import partial
from itertools import combinations

import pooch
import pytest

from morl_lib.study import corpora

NAME = "shakespeare/dev.tsv"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "train", "least_test"),
    [
        ("style-sample", 40, 32),
        ("translation-sample", 40, 32),
        full("shakespeare", 100, 1400),
        full("iwslt2017", 200, 1100),
        full("sst-2-13", 32, 1821),
    ],
)
def test_splits_are_disjoint(name, train, least_test):
    corpus = corpora.CORPORA[name]()
    assert len(corpus["train"]) == train
    assert len(corpus["test"]) >= least_test
    for a, b in combinations(corpus.values(), 2):
        assert not {text.lower() for text in a["input"]} & {text.lower() for text in b["input"]}


@pytest.mark.parametrize("name", ["style-sample", full("shakespeare")])
def test_the_stand_in_classifier_never_trains_on_an_input(name):
    inputs = {text for rows in corpora.CORPORA[name]().values() for text in rows["input"]}
    assert inputs.isdisjoint(corpora.PAIRS[name]()["modern"])


@pytest.mark.full
def test_translations_are_aligned():
    test = corpora.iwslt2017()["test"].to_pandas()
    assert test["input"].str.len().corr(test["reference"].str.len()) > 0.9


def test_a_missing_or_altered_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MORL_DATA_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"dev\.tsv is missing\. Copy it from https"):
        corpora.fetch(NAME)
    (tmp_path / "shakespeare").mkdir()
    (tmp_path / NAME).write_text("text\tlabel\n")
    with pytest.raises(ValueError, match=r"dev\.tsv has the SHA-256 checksum \w+, not f3766b"):
        corpora.fetch(NAME)


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    monkeypatch.delenv("MORL_DATA_DIR", raising=False)
    monkeypatch.setenv("MORL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = tmp_path / "dev.tsv"
    source.write_text("served")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(corpora.FILES, NAME, (address, "0" * 64))
        with pytest.raises(ValueError, match="SHA256 hash of downloaded file"):
            corpora.fetch(NAME)
        monkeypatch.setitem(corpora.FILES, NAME, (address, pooch.file_hash(str(source))))
        corpora.fetch(NAME)
        source.unlink()
        assert corpora.fetch(NAME).read_text() == "served"
        monkeypatch.setitem(corpora.FILES, "absent.tsv", (address, "0" * 64))
        with pytest.raises(OSError, match=r"Cannot download .*absent\.tsv.*MORL_DATA_DIR"):
            corpora.fetch("absent.tsv")
        server.shutdown()
