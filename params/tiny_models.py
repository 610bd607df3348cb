"""Build the models of tiny.yaml: real architectures, with seeded random weights."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from morl_lib.study.corpora import SAMPLE

FOLDER = Path(__file__).parents[1] / "outputs" / "tiny-models"
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
CHAT = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}reply:\n{% endif %}"
)


def tokenizer(template):
    """Byte-level, like GPT-2's, with the sample's commonest words as single tokens."""
    files = sorted(SAMPLE.glob("*.tsv"))
    text = " ".join(file.read_text(encoding="utf-8") for file in files)
    words = [f"Ġ{word}" for word, _ in Counter(re.findall(r" ([a-z]+)\b", text)).most_common(400)]
    pieces = [*SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL)


def save(name, model, template):
    rng = np.random.default_rng(0)  # NumPy's stream is the same on every processor
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim > 1:
            weight.data = torch.tensor(rng.normal(0, 0.2, weight.shape), dtype=torch.float32)
            if len(weight) == model.config.vocab_size:
                weight.data[3:259] *= 0.3  # write mostly words, and few loose bytes
    model.save_pretrained(FOLDER / name)
    tokenizer(template).save_pretrained(FOLDER / name)


def build():
    shutil.rmtree(FOLDER, ignore_errors=True)
    hf.logging.disable_progress_bar()
    shared = {"vocab_size": len(tokenizer("$A")), **IDS}
    causal = hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=512, **shared)
    save("causal", hf.GPT2LMHeadModel(causal), "$A")
    shutil.copytree(FOLDER / "causal", FOLDER / "chat")
    chat = tokenizer("<s> $A")  # its template has the start token too, which must not come twice
    chat.chat_template = CHAT
    chat.save_pretrained(FOLDER / "chat")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    seq2seq = hf.T5Config(decoder_start_token_id=1, **sizes, **shared)
    save("seq2seq", hf.T5ForConditionalGeneration(seq2seq), "$A </s>")

    def encoder(**options):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 514}
        layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return hf.RobertaConfig(**sizes, **layers, **dropout, **shared, **options)

    # The encoder has a head too, so that fine-tuning it draws no random numbers from torch.
    # The other two have the labels of the paper's classifiers.
    for name, labels in {
        "encoder": ["LABEL_0", "LABEL_1"],
        "style": ["modern", "shakespearean"],
        "sentiment": ["Negative", "Neutral", "Positive"],
    }.items():
        config = encoder(id2label=dict(enumerate(labels)))
        save(name, hf.RobertaForSequenceClassification(config), "<s> $A </s>")

    masking, config = tokenizer("<s> $A </s>"), encoder()
    masking.add_special_tokens({"mask_token": "<mask>"})
    config.vocab_size = len(masking)
    save("masked", hf.RobertaForMaskedLM(config), "<s> $A </s>")
    masking.save_pretrained(FOLDER / "masked")


if __name__ == "__main__":
    build()
