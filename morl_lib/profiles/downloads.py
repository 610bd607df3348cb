"""The public data files, from fixed commits. `docs/data.md` has the credits."""

import os
from pathlib import Path

import pooch

from morl_lib.base.storage import as_path, cache_folder

GITHUB = "https://raw.githubusercontent.com"
RLPROMPT = f"{GITHUB}/mingkaid/rl-prompt/30528c21e5eb6cbeefa3036d7c7e4ae7e98e597e/examples"
PLAYS = f"{GITHUB}/harsh19/Shakespearizing-Modern-English/e2669eadf12b59573847ac725ce6ce685eff528d"
TED = f"{GITHUB}/hlt-mt/WIT3/e43615b79232e9cc0fccc76d90fd1c658146d29d/archive/2017-01-ted-test"
APE = f"{GITHUB}/keirp/automatic_prompt_engineer/eac521c79a78965245ce7745dcc9f6b0792c7ec7"
POLYAI = f"{GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
ASSET = f"{GITHUB}/facebookresearch/asset/9d659040d0d8942dbc4cd65cf357563b43fd9ab4"
ADDRESSES = {  # how a path in the data folder starts, and what stands for that in its address
    "shakespeare/train.modern": f"{PLAYS}/data/train.modern",
    "shakespeare/train.original": f"{PLAYS}/data/train.original",
    "shakespeare/": f"{RLPROMPT}/text-style-transfer/data/shakespeare/100-shot/100-100/",
    "iwslt2017/de-en": f"{TED}/texts/de/en/de-en",
    "iwslt2017/en-de": f"{TED}/texts/en/de/en-de",
    "few-shot/": f"{RLPROMPT}/few-shot-classification/data/16-shot/",
    "instruction-induction/": f"{APE}/experiments/data/instruction_induction/raw/",
    "restaurant8k/": f"{POLYAI}/span_extraction/restaurant8k/",
    "asset/": f"{ASSET}/dataset/",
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
    url, own = f"{address}/{Path(name).name}", os.environ.get("MORL_DATA_DIR")
    if not own:
        try:
            return Path(pooch.retrieve(url, expected, name, cache_folder() / "corpora"))
        except OSError as error:
            raise OSError(
                f"Cannot download {url}. Save it as {name} in a folder and set MORL_DATA_DIR to "
                f"that folder, or use the `quick` profile, which needs no corpus.\n{error}"
            ) from None
    path = as_path(own) / name
    remedy = f"Copy it from {url}, or unset MORL_DATA_DIR to have it downloaded."
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. {remedy}")
    if (found := pooch.file_hash(str(path))) != expected:
        raise ValueError(f"{path} has the SHA-256 checksum {found}, not {expected}. {remedy}")
    return path
