"""The study's architectures with random weights, for timing on a machine with no network.

They share a made-up vocabulary in which a word is one token. One token in `MEAN_LENGTH` ends an
output, so outputs are about as long as the real models'.
"""

import itertools
import re
import string
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from morl_lib.engine.pretrained import quietly
from morl_lib.runs.saving.storage import atomic
from morl_lib.study.corpora import SAMPLE

FOLDER = Path(__file__).parents[1] / "outputs" / "random-models"
MEAN_LENGTH = 16
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


def tokenizer(size: int, template: str) -> Any:
    text = " ".join(file.read_text(encoding="utf-8") for file in sorted(SAMPLE.glob("*.tsv")))
    invented = ("q" + "".join(w) for w in itertools.product(string.ascii_lowercase, repeat=4))
    words = dict.fromkeys(itertools.chain(SPECIAL.values(), re.findall(r"\w+", text), invented))
    core = Tokenizer(models.WordLevel(dict(zip(words, range(size), strict=False)), "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    marks = {"cls_token": "<s>", "sep_token": "</s>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=512, **SPECIAL, **marks
    )


def roberta(width: int, layers: int, **options: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    shape = {"num_attention_heads": width // 64, "max_position_embeddings": 514}
    return hf.AutoConfig.for_model("roberta", vocab_size=50265, **sizes, **shape, **IDS, **options)


def build(name: str, narrow: bool = False) -> str:
    """The folder of a random model shaped like the one called `name`.

    A `narrow` one makes the same calls, on far smaller tensors.
    """
    t5 = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
    labels = {"id2label": {0: "shakespearean", 1: "positive"}}
    kind, config, template = {
        "gpt2": (hf.AutoModelForCausalLM, hf.AutoConfig.for_model("gpt2", **IDS), "$A"),
        "distilgpt2": (
            hf.AutoModelForCausalLM,
            hf.AutoConfig.for_model("gpt2", n_layer=6, **IDS),
            "$A",
        ),
        "flan-t5-small": (
            hf.AutoModelForSeq2SeqLM,
            hf.AutoConfig.for_model("t5", decoder_start_token_id=1, **t5, **IDS),
            "$A </s>",
        ),
        "roberta-large": (hf.AutoModel, roberta(1024, 17), "<s> $A </s>"),
        "distilroberta-base": (hf.AutoModel, roberta(768, 5), "<s> $A </s>"),
        "roberta-base": (
            hf.AutoModelForSequenceClassification,
            roberta(768, 12, **labels),
            "<s> $A </s>",
        ),
        "distilbert": (
            hf.AutoModelForSequenceClassification,
            hf.AutoConfig.for_model("distilbert", **labels, **IDS),
            "<s> $A </s>",
        ),
    }[name]
    if narrow:
        name += "-narrow"
        config.hidden_size = 32
        config.num_attention_heads = 1
        config.update(
            {key: 32 for key in ("intermediate_size", "hidden_dim", "d_ff") if key in config}
        )
    if not (FOLDER / name).exists():
        torch.manual_seed(0)
        model = kind.from_config(config).bfloat16()
        if model.can_generate():
            model.generation_config.eos_token_id = list(range(2, config.vocab_size, MEAN_LENGTH))
            model.get_output_embeddings().weight.data.normal_(0, 0.02)  # or T5 repeats one token
        with atomic(FOLDER / name) as draft, quietly():
            model.save_pretrained(draft)
            tokenizer(config.vocab_size, template).save_pretrained(draft)
    return str(FOLDER / name)
