"""Frozen transformers models: loaded once, on the best device, and fed in batches."""

import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from morl_lib.base import lazy
from morl_lib.models.int8 import quantise
from morl_lib.models.kernels import PACKABLE, accelerate, can_pack, centre_head

Precision = Literal["auto", "float32", "bfloat16", "int8", "int7"]
BITS = {"int8": 8, "int7": 7}  # of the weights
Tokens = tuple[int, ...]
FLOAT32_ONLY = {"xlnet"}  # some of their tensors stay in float32, whatever the weights are in


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_precision(precision: Precision, model: str | None = None) -> str:
    """`auto` is bfloat16 where that beats float32. So is an integer that cannot be had."""
    if precision != "float32" and model and load_config(model).model_type in FLOAT32_ONLY:
        if precision == "bfloat16":
            raise ValueError(f"{model} cannot run in bfloat16. Give it `precision='float32'`.")
        return "float32"
    if precision in ("float32", "bfloat16"):
        return precision
    if torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    cpu = torch.cpu.get_capabilities()
    vnni = cpu.get("avx512_vnni") or cpu.get("avx_vnni")
    integers = precision in BITS and model and can_pack(device(), torch.float32)
    if integers and load_config(model).model_type in PACKABLE:
        if vnni:
            return "int8"
        if precision == "int7" and cpu.get("avx2"):
            return "int7"
    # Intel's AVX-512 has bfloat16 too, but at 0.6 times the speed of its float32.
    fast = cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"])
    return "bfloat16" if fast else "float32"


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the progress bars and weight reports that transformers prints for every model."""
    logging = lazy.transformers.logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": 1}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def locate(name: str) -> tuple[str, str | None]:
    """A model's folder or its name on the hub, and its revision if it is `name@revision`."""
    if Path(folder := os.path.expanduser(name)).is_dir():  # noqa: PTH111 (it allows `~nobody`)
        return folder, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, with an error that names the model, and no code from the hub."""
    place, revision = locate(name)
    if "Model" in kind.__name__:
        options["use_kernels"] = False
    try:
        with quietly():
            return kind.from_pretrained(
                place, revision=revision, trust_remote_code=False, **options
            )
    except OSError as error:
        raise OSError(
            f"Cannot load the model {name!r}. Check the name and the connection to "
            f"huggingface.co, or give a folder that holds a model instead.\n{error}"
        ) from None


@cache
def load_config(name: str) -> Any:
    return from_pretrained(lazy.transformers.AutoConfig, name)


@cache
def is_masked(name: str) -> bool:
    """Whether a model fills masks, as BERT does, and writes no text."""
    config = load_config(name)
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in lazy.transformers.MODEL_FOR_MASKED_LM_MAPPING and not decodes


@cache
def load_tokenizer(name: str, **options: Any) -> Any:
    return from_pretrained(lazy.transformers.AutoTokenizer, name, **options)


def tokenize(tokenizer: Any, texts: list[str], **options: Any) -> list[Tokens]:
    """Each text's tokens. A text that comes again is not read again."""
    distinct = list(dict.fromkeys(texts))
    rows = tokenizer(distinct, return_attention_mask=False, **options).input_ids
    tokens = dict(zip(distinct, map(tuple, rows), strict=True))
    return [tokens[text] for text in texts]


@cache
def vocabulary(tokenizer: Any) -> list[str]:
    """The text of each token, by id."""
    return list(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))


@cache
def special_tokens(tokenizer: Any) -> list[int]:
    """`all_special_ids` leaves out those that were added, such as `<file_sep>`."""
    added = {token for token, text in tokenizer.added_tokens_decoder.items() if text.special}
    return sorted(added.union(tokenizer.all_special_ids))


def load_model(
    kind: Any, name: str, precision: Precision, pack: bool = True, **options: Any
) -> Any:
    """One copy serves all who ask. Only a model that is not packed passes gradients."""
    used = resolve_precision("auto" if precision in BITS and not pack else precision, name)
    return load_once(kind, name, used, pack, **options)


@cache
@torch.inference_mode(False)  # whoever asks first, the model may later pass gradients
def load_once(kind: Any, name: str, used: str, pack: bool, **options: Any) -> Any:
    half, causal = used == "bfloat16", kind is lazy.transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if half else torch.float32
    centred = used != "float32" and causal and load_config(name).model_type == "gpt2"
    options["dtype"] = torch.float32 if centred else dtype
    if half and device().type == "cpu":
        options["attn_implementation"] = "eager"  # on sentences it beats torch's fused kernel
    with torch.random.fork_rng(devices=[]):
        model, info = from_pretrained(kind, name, output_loading_info=True, **options)
    # transformers fills missing weights with random numbers. A bare encoder's pooler is unused.
    if missing := sorted(key for key in info["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(
            f"{name} has no trained weights for {', '.join(missing[:4])}. "
            f"Choose a model that was trained as a {type(model).__name__}."
        )
    if centred:
        model = centre_head(model).to(dtype)
    model.to(device()).eval().requires_grad_(False)
    if used in BITS:
        quantise(model, load_tokenizer(name), BITS[used])
    return accelerate(model, pack)


def forward(model: Any, attention_cache: Any, **inputs: Any) -> tuple[Any, Any]:
    """Read more tokens. Returns the model's output and its cache, if it keeps one."""
    # transformers renamed this argument within version 5.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(**inputs, **{name: attention_cache}, use_cache=True)
    return output, output.get(name)


def batch_tokens() -> int:
    """Enough to keep the device busy, and few enough to need little padding or memory."""
    return 16_384 if device().type == "cuda" else 512


def batches(lengths: Sequence[int], max_tokens: int, tight: bool = False) -> Iterator[list[int]]:
    """Group indices by length, so that each padded batch holds at most `max_tokens`.

    If `tight`, a batch also ends where the next row would pad it by more than a call costs.
    """
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        full = (len(batch) + 1) * lengths[index] > max_tokens
        padding = len(batch) * (lengths[index] - lengths[batch[-1]]) if batch else 0
        if batch and (full or (tight and padding > max_tokens // 24)):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def pad(rows: Sequence[Sequence[int]], value: int, side: str = "right") -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, both `[rows, longest]`, on the device."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max())[:: -1 if side == "left" else 1] < lengths[:, None]
    ids = np.full(mask.shape, value)
    ids[mask] = list(chain.from_iterable(rows))
    return to_device(ids), to_device(mask.astype(np.int64))


def to_device(values: np.ndarray) -> Tensor:
    """Without waiting for the work that a GPU has queued."""
    return torch.from_numpy(values).to(device(), non_blocking=True)
