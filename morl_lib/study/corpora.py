"""The corpora: public files from fixed commits, as disjoint train, validation and test splits.

`docs/data.md` has the credits.
"""

import os
import re
import tarfile
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeAlias
from xml.etree import ElementTree

import pandas as pd
import pooch

from morl_lib.engine import lazy
from morl_lib.rewards.guards import letters
from morl_lib.runs.saving.storage import as_path, cache_folder

Dataset: TypeAlias = "lazy.datasets.Dataset"
Splits: TypeAlias = "lazy.datasets.DatasetDict"

SAMPLE = Path(__file__).parent / "sample"
SPLITS = ("train", "validation", "test")
FEW_SHOT_SPLITS = (100, 13, 21, 42, 87)  # the seeds that RLPrompt drew its splits with
GITHUB = "https://raw.githubusercontent.com"
RLPROMPT = f"{GITHUB}/mingkaid/rl-prompt/30528c21e5eb6cbeefa3036d7c7e4ae7e98e597e/examples"
PLAYS = f"{GITHUB}/harsh19/Shakespearizing-Modern-English/e2669eadf12b59573847ac725ce6ce685eff528d"
TED = f"{GITHUB}/hlt-mt/WIT3/e43615b79232e9cc0fccc76d90fd1c658146d29d/archive/2017-01-ted-test"
APE = f"{GITHUB}/keirp/automatic_prompt_engineer/eac521c79a78965245ce7745dcc9f6b0792c7ec7"
POLYAI = f"{GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
ADDRESSES = {  # how a path in the data folder starts, and what stands for that in its address
    "shakespeare/train.modern": f"{PLAYS}/data/train.modern",
    "shakespeare/train.original": f"{PLAYS}/data/train.original",
    "shakespeare/": f"{RLPROMPT}/text-style-transfer/data/shakespeare/100-shot/100-100/",
    "iwslt2017/de-en": f"{TED}/texts/de/en/de-en",
    "iwslt2017/en-de": f"{TED}/texts/en/de/en-de",
    "few-shot/": f"{RLPROMPT}/few-shot-classification/data/16-shot/",
    "instruction-induction/": f"{APE}/experiments/data/instruction_induction/raw/",
    "restaurant8k/": f"{POLYAI}/span_extraction/restaurant8k/",
}


def address_of(name: str) -> str:
    start = next(start for start in ADDRESSES if name.startswith(start))
    return ADDRESSES[start] + name.removeprefix(start)


FILES = {  # path in the data folder: (address of its folder, SHA-256)
    name: (address_of(name).rpartition("/")[0], checksum)
    for name, checksum in map(
        str.split, Path(__file__).with_name("checksums.txt").read_text().splitlines()
    )
}


def fetch(name: str) -> Path:
    """A checked file: from `MORL_DATA_DIR` if that is set, and otherwise downloaded once."""
    address, expected = FILES[name]
    url = f"{address}/{Path(name).name}"
    own = os.environ.get("MORL_DATA_DIR")
    if not own:
        try:
            folder = cache_folder() / "corpora"
            return Path(pooch.retrieve(url, expected, name, folder, progressbar=True))
        except OSError as error:
            raise OSError(
                f"Cannot download {url}. Save it as {name} in a folder and set MORL_DATA_DIR to "
                f"that folder, or use the `quick` profile, which needs no corpus.\n{error}"
            ) from None
    path = as_path(own) / name
    remedy = f"Copy it from {url}, or unset MORL_DATA_DIR to have it downloaded."
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. {remedy}")
    found = pooch.file_hash(str(path))
    if found != expected:
        raise ValueError(f"{path} has the SHA-256 checksum {found}, not {expected}. {remedy}")
    return path


def as_dataset(table: pd.DataFrame) -> Dataset:
    lazy.datasets.disable_progress_bars()
    return lazy.datasets.Dataset.from_pandas(table)


def read_tsv(path: Path) -> Dataset:
    return as_dataset(pd.read_csv(path, sep="\t", keep_default_na=False))


def disjoint(*splits: Dataset) -> Splits:
    """Drop inputs that an earlier split has, and shuffle, so the first rows are a fair sample."""
    corpus = lazy.datasets.DatasetDict()
    seen: set[str] = set()
    for name, rows in zip(SPLITS, splits, strict=True):
        keys = [letters(text) for text in rows["input"]]
        corpus[name] = rows.select([i for i, key in enumerate(keys) if key not in seen])
        seen.update(keys)
    return corpus.shuffle(seed=0)


def sample(name: str) -> Splits:
    rows = read_tsv(SAMPLE / f"{name}.tsv")
    splits = (rows.filter(split.__eq__, input_columns="split") for split in SPLITS)
    return disjoint(*splits).remove_columns("split")


def shakespeare_tables() -> list[Dataset]:
    return [read_tsv(fetch(f"shakespeare/{name}.tsv")) for name in ("train", "dev", "test")]


def shakespeare() -> Splits:
    """The modern English rows (label 1) of RLPrompt's 100-example split."""
    modern = (rows.filter(lambda row: row["label"] == 1) for rows in shakespeare_tables())
    return disjoint(
        *(rows.select_columns("text").rename_column("text", "input") for rows in modern)
    )


def iwslt2017() -> Splits:
    """200 sentences from half of tst2016's talks, 100 from the other half, and all of tst2017."""

    def talks(year: int, source: str, target: str) -> list[list[str]]:
        pair = f"{source}-{target}"
        with tarfile.open(fetch(f"iwslt2017/{pair}.tgz")) as archive:
            file = archive.extractfile(f"{pair}/IWSLT17.TED.tst{year}.{pair}.{source}.xml")
            assert file is not None
            documents = ElementTree.parse(file).iter("doc")
        return [["".join(seg.itertext()).strip() for seg in doc.iter("seg")] for doc in documents]

    def sentences(year: int, which: slice) -> Dataset:
        german = talks(year, "de", "en")[which]
        english = talks(year, "en", "de")[which]
        aligned = zip(chain(*german), chain(*english), strict=True)
        return as_dataset(pd.DataFrame(aligned, columns=["input", "reference"])).shuffle(seed=0)

    return disjoint(
        sentences(2016, slice(0, None, 2)).take(200),
        sentences(2016, slice(1, None, 2)).take(100),
        sentences(2017, slice(None)),
    )


def shakespeare_pairs() -> Dataset:
    """Aligned lines of the plays, detokenised, less any that the style task itself uses."""

    def lines(side: str) -> list[str]:
        text = fetch(f"shakespeare/train.{side}.nltktok").read_text(encoding="utf-8")
        return re.sub(r" ([,.?!;:)])", r"\1", text).replace("( ", "(").splitlines()

    used = {letters(text) for rows in shakespeare_tables() for text in rows["text"]}
    pairs = [
        (modern, original)
        for modern, original in zip(lines("modern"), lines("original"), strict=True)
        if letters(modern) != letters(original)
        and used.isdisjoint({letters(modern), letters(original)})
    ]
    return as_dataset(pd.DataFrame(pairs, columns=["modern", "shakespearean"]))


def few_shot(name: str, split: int) -> Splits:
    """One of RLPrompt's 16-shot splits, with every test row, so that scores compare with theirs."""
    files = [f"16-{split}/train", f"16-{split}/dev", "16-100/test"]
    tables = (read_tsv(fetch(f"few-shot/{name}/{file}.tsv")) for file in files)
    renamed = (rows.rename_columns({"sentence": "input", "label": "reference"}) for rows in tables)
    return lazy.datasets.DatasetDict(zip(SPLITS, renamed, strict=True)).shuffle(seed=0)


CORPORA: dict[str, Callable[[], Splits]] = {
    "style-sample": lambda: sample("style"),
    "translation-sample": lambda: sample("translation"),
    "shakespeare": shakespeare,
    "iwslt2017": iwslt2017,
}
PAPER_CORPORA = list(CORPORA)
CORPORA |= {
    f"{name}-{split}": partial(few_shot, name, split)
    for name in ("sst-2", "trec")
    for split in FEW_SHOT_SPLITS
}
PAIRS: dict[str, Callable[[], Dataset]] = {
    "style-sample": lambda: read_tsv(SAMPLE / "style_pairs.tsv"),
    "shakespeare": shakespeare_pairs,
}


def corpus_tables(name: str) -> dict[str, pd.DataFrame]:
    """Each split of a corpus as a table of `row`, `input` and any `reference`."""
    tables = {}
    for split, rows in CORPORA[name]().items():
        texts = rows.to_pandas().filter(["input", "reference"]).astype(str)
        tables[str(split)] = texts.reset_index(names="row")
    return tables
