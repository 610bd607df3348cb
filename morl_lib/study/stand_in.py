"""A style classifier fine-tuned on first use, for profiles that do without the paper's."""

import shutil
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from tqdm import tqdm

from morl_lib.engine import lazy, pretrained
from morl_lib.engine.settings import check_choice
from morl_lib.rewards.language import Classifier
from morl_lib.runs.identity import weights
from morl_lib.runs.saving.storage import atomic, cache_folder, digest, locked, read_json, write_json
from morl_lib.study.corpora import PAIRS, Dataset

LABELS = ["modern", "shakespearean"]
BATCH_PAIRS = 8
MOST_TOKENS = 64  # of a sentence in training
HOLD_OUT_ONE_IN = 10  # pairs, on which its accuracy is measured
MOST_HELD_OUT = 250


class StandIn(Classifier):
    """The probability of `label` under `model`, once it is fine-tuned on pairs from `corpus`."""

    kind: Literal["stand-in"] = "stand-in"  # type: ignore[assignment]
    corpus: str
    pairs: PositiveInt
    skip: NonNegativeInt = 0
    epochs: PositiveInt = 1
    learning_rate: PositiveFloat = 5e-5

    @field_validator("corpus", "label")
    @classmethod
    def _check_names(cls, given: str, info: Any) -> str:
        check_choice(info.field_name, given, PAIRS if info.field_name == "corpus" else LABELS)
        return given

    def source(self) -> str:
        return str(trained(self, folder_of(self)))

    def accuracy(self) -> dict[str, float]:
        """The share of held-out sentences classified correctly, and their number."""
        return dict(read_json(trained(self, folder_of(self)) / "accuracy.json"))


@weights.record_of.register
def record_of(stand_in: StandIn) -> dict[str, Any]:
    """A stand-in is identified by its recipe, since its weights differ between machines."""
    name = folder_of(stand_in).name
    base_model = pretrained.Pretrained
    return weights.record_of.dispatch(base_model)(stand_in) | {"revision": name, "weights": name}


@weights.matches.register
def matches(stand_in: StandIn, record: dict[str, Any]) -> bool:
    if "weights" in record:
        return bool(record["weights"] == folder_of(stand_in).name)
    # The first release named the recipe after the base model's revision.
    name = recipe_name(stand_in, weights.revision(stand_in.pinned()))
    return bool(record["revision"] == name)


@cache
def pairs_of(options: StandIn) -> tuple[Dataset, Dataset]:
    """The pairs that a stand-in is trained on, and those that are held out."""
    pairs = PAIRS[options.corpus]().shuffle(seed=0)
    held_out = pairs.take(min(len(pairs) // HOLD_OUT_ONE_IN, MOST_HELD_OUT))
    left = len(pairs) - len(held_out)
    if options.skip >= left:
        raise ValueError(f"skip={options.skip} leaves none of {options.corpus}'s {left} pairs.")
    train = pairs.skip(len(held_out) + options.skip)
    return train.take(min(options.pairs, len(train))), held_out


def folder_of(options: StandIn) -> Path:
    name = recipe_name(options, weights.fingerprint(options.pinned()))
    return cache_folder() / "classifiers" / name


@cache
def recipe_name(options: StandIn, base_model: str) -> str:
    train, _ = pairs_of(options)
    return digest([options.epochs, options.learning_rate, base_model], train.to_dict())


def is_whole(folder: Path) -> bool:
    try:
        for path in {folder / "config.json", folder / "accuracy.json", *folder.glob("*.json")}:
            read_json(path)
        with safetensors.safe_open(folder / "model.safetensors", "pt"):
            return any(folder.glob("tokenizer*"))
    except (OSError, ValueError, safetensors.SafetensorError):
        return False


@cache
def trained(options: StandIn, folder: Path) -> Path:
    """The classifier's folder. The first process to ask trains it, and any others wait."""
    train, held_out = pairs_of(options)
    with locked(folder.parent, f".{folder.name}.lock", wait=-1):
        if is_whole(folder):
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        tokenizer = pretrained.load_tokenizer(options.pinned())
        with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
            torch.manual_seed(0)
            model = fine_tune(options, tokenizer, train)
        with atomic(folder) as temporary, pretrained.quietly():
            model.save_pretrained(temporary)
            tokenizer.save_pretrained(temporary)
            write_json(temporary / "accuracy.json", measure(model, tokenizer, held_out))
    return folder


def fine_tune(options: StandIn, tokenizer: Any, pairs: Dataset) -> Any:
    """AdamW with a rate that falls to zero. A batch holds both sides of pairs of like length."""
    kind = lazy.transformers.AutoModelForSequenceClassification
    model = pretrained.from_pretrained(kind, options.pinned(), id2label=dict(enumerate(LABELS)))
    model.to(pretrained.device()).train().get_input_embeddings().requires_grad_(False)

    by_length = np.argsort([max(map(len, pair.values())) for pair in pairs], kind="stable")
    batches = [by_length[i : i + BATCH_PAIRS] for i in range(0, len(pairs), BATCH_PAIRS)]
    rng = np.random.default_rng(0)
    order = [batches[i] for _ in range(options.epochs) for i in rng.permutation(len(batches))]
    adam = torch.optim.AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, total_iters=len(order))
    mixed = options.precision != "float32" and pretrained.resolve_precision("auto") == "bfloat16"
    for batch in tqdm(order, desc=f"fine-tuning {Path(options.model).name}", unit="batch"):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed):
            loss = model(**labelled(tokenizer, pairs[batch])).loss
        loss.backward()
        adam.step()
        adam.zero_grad()
        schedule.step()
    return model.eval()


@torch.no_grad()
def measure(model: Any, tokenizer: Any, pairs: Dataset) -> dict[str, float]:
    batches = [labelled(tokenizer, batch) for batch in pairs.iter(BATCH_PAIRS)]
    right = torch.cat([model(**batch).logits.argmax(-1) == batch["labels"] for batch in batches])
    return {"accuracy": right.float().mean().item(), "sentences": len(right)}


def labelled(tokenizer: Any, pairs: dict[str, list[str]]) -> Any:
    texts = [text for label in LABELS for text in pairs[label]]
    batch = tokenizer(
        texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
    )
    batch["labels"] = torch.arange(len(LABELS)).repeat_interleave(len(texts) // len(LABELS))
    return batch.to(pretrained.device())
