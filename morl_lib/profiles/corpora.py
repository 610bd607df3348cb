"""The corpora, as disjoint train, validation and test splits. `docs/data.md` has the credits."""

import os
import re
import tarfile
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import datasets
import pooch
from datasets import Dataset, DatasetDict

from morl_lib.base.storage import cache_folder

datasets.disable_progress_bars()

GITHUB = "https://raw.githubusercontent.com"
RLPROMPT = (
    f"{GITHUB}/mingkaid/rl-prompt/30528c21e5eb6cbeefa3036d7c7e4ae7e98e597e"
    "/examples/text-style-transfer/data/shakespeare/100-shot/100-100"
)
PLAYS = (
    f"{GITHUB}/harsh19/Shakespearizing-Modern-English/e2669eadf12b59573847ac725ce6ce685eff528d/data"
)
TED = (
    f"{GITHUB}/hlt-mt/WIT3/e43615b79232e9cc0fccc76d90fd1c658146d29d/archive/2017-01-ted-test/texts"
)
FILES = {  # path in the data folder: (address of its folder, SHA-256)
    "iwslt2017/de-en.tgz": (
        f"{TED}/de/en",
        "b0034e3c957da26eaf3c573390c3fc669d509ea94c0b398889ad74bddadb4974",
    ),
    "iwslt2017/en-de.tgz": (
        f"{TED}/en/de",
        "0c786a6905618af716da365592594473481ba9548a922506aaf6c17f1aee27e4",
    ),
    "shakespeare/dev.tsv": (
        RLPROMPT,
        "f3766ba697470f273ca29e6c9285e8436790ecd59726e00dd99146c077877bb2",
    ),
    "shakespeare/test.tsv": (
        RLPROMPT,
        "e359e5f7667f9c9d633ebff19e42c2e02fb2a86b051f2f0def63935f839fe6b7",
    ),
    "shakespeare/train.modern.nltktok": (
        PLAYS,
        "ff73ae895942fd2e45115a04365dc3ee85fc45dded4a49377c10a4b71adab7e8",
    ),
    "shakespeare/train.original.nltktok": (
        PLAYS,
        "50949f40c99e6892fae0965287c24d457588fcf34f677852f3b80ecb9dbdd295",
    ),
    "shakespeare/train.tsv": (
        RLPROMPT,
        "e7de3597dcac158d8beae4588b8c057e9007056163d15e93c7f687ab31e0e71d",
    ),
}
SAMPLE = Path(__file__).parent / "sample"
SPLITS = ("train", "validation", "test")


def fetch(name: str) -> Path:
    """A checked file: from `MORL_DATA_DIR` if that is set, and otherwise downloaded once."""
    address, expected = FILES[name]
    url, own = f"{address}/{Path(name).name}", os.environ.get("MORL_DATA_DIR")
    if not own:
        try:
            return Path(pooch.retrieve(url, expected, name, cache_folder() / "corpora"))
        except OSError as error:
            raise OSError(
                f"Cannot download {url}. Save it as {name} in a folder and set MORL_DATA_DIR to "
                f"that folder, or use the `quick` profile, which needs no corpus.\n{error}"
            ) from None
    path = Path(own) / name
    remedy = f"Copy it from {url}, or unset MORL_DATA_DIR to have it downloaded."
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. {remedy}")
    if (found := pooch.file_hash(str(path))) != expected:
        raise ValueError(f"{path} has the SHA-256 checksum {found}, not {expected}. {remedy}")
    return path


def read_tsv(path: Path) -> Dataset:
    cache = str(cache_folder() / "datasets")
    return Dataset.from_csv(
        str(path), sep="\t", keep_default_na=False, cache_dir=cache, keep_in_memory=True
    )


def letters(text: str) -> str:
    """What two copies of a sentence share, whatever their case, spacing and punctuation."""
    return re.sub(r"\W", "", text.lower())


def disjoint(*splits: Dataset) -> DatasetDict:
    """Drop inputs that an earlier split has, and shuffle, so the first rows are a fair sample."""
    corpus, seen = DatasetDict(), set[str]()
    for name, rows in zip(SPLITS, splits, strict=True):
        keys = [letters(text) for text in rows["input"]]
        corpus[name] = rows.select([i for i, key in enumerate(keys) if key not in seen])
        seen.update(keys)
    return corpus.shuffle(seed=0)


def sample(name: str) -> DatasetDict:
    rows = read_tsv(SAMPLE / f"{name}.tsv")
    splits = (rows.filter(split.__eq__, input_columns="split") for split in SPLITS)
    return disjoint(*splits).remove_columns("split")


def shakespeare_tables() -> list[Dataset]:
    return [read_tsv(fetch(f"shakespeare/{name}.tsv")) for name in ("train", "dev", "test")]


def shakespeare() -> DatasetDict:
    """The modern English rows (label 1) of RLPrompt's 100-example split."""
    modern = (rows.filter(lambda row: row["label"] == 1) for rows in shakespeare_tables())
    return disjoint(
        *(rows.select_columns("text").rename_column("text", "input") for rows in modern)
    )


def iwslt2017() -> DatasetDict:
    """200 sentences from half of tst2016's talks, 100 from the other half, and all of tst2017."""

    def talks(year: int, source: str, target: str) -> list[list[str]]:
        pair = f"{source}-{target}"
        with tarfile.open(fetch(f"iwslt2017/{pair}.tgz")) as archive:
            file = archive.extractfile(f"{pair}/IWSLT17.TED.tst{year}.{pair}.{source}.xml")
            assert file is not None
            documents = ElementTree.parse(file).iter("doc")
        return [["".join(seg.itertext()).strip() for seg in doc.iter("seg")] for doc in documents]

    def sentences(year: int, which: slice) -> Dataset:
        german, english = talks(year, "de", "en")[which], talks(year, "en", "de")[which]
        aligned = zip(chain(*german), chain(*english), strict=True)
        rows = [{"input": source, "reference": target} for source, target in aligned]
        return Dataset.from_list(rows).shuffle(seed=0)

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
    return Dataset.from_list(
        [
            {"modern": modern, "shakespearean": original}
            for modern, original in zip(lines("modern"), lines("original"), strict=True)
            if letters(modern) != letters(original)
            and used.isdisjoint({letters(modern), letters(original)})
        ]
    )


CORPORA: dict[str, Callable[[], DatasetDict]] = {
    "style-sample": lambda: sample("style"),
    "translation-sample": lambda: sample("translation"),
    "shakespeare": shakespeare,
    "iwslt2017": iwslt2017,
}
PAIRS: dict[str, Callable[[], Dataset]] = {
    "style-sample": lambda: read_tsv(SAMPLE / "style_pairs.tsv"),
    "shakespeare": shakespeare_pairs,
}
