"""The paper's r_1 … r_m: `fn(outputs, inputs, references)` gives each output a number in [0, 1].

Section 4.1 uses `bertscore` for content, `classifier` for style and sentiment, and `bleu`. The
other rewards are not in the paper. Each name here is imported on first use.
"""

from morl_lib.engine.lazy import front_door

# Each built-in reward's class, by its `kind` in a params file.
KINDS = {
    "bertscore": "rewards.language:BERTScore",
    "bleu": "rewards.overlap:BLEU",
    "chrf": "rewards.overlap:ChrF",
    "classifier": "rewards.language:Classifier",
    "exact": "rewards.overlap:Exact",
    "fields": "rewards.structured:Fields",
    "fluency": "rewards.language:Fluency",
    "json": "rewards.structured:ValidJSON",
    "judge": "optimizer.judge:Judge",
    "label_probability": "rewards.language:LabelProbability",
    "length": "rewards.lengths:Length",
    "not_copied": "rewards.guards:NotCopied",
    "not_echoed": "rewards.guards:NotEchoed",
    "prompt_length": "rewards.lengths:PromptLength",
}
__getattr__, __dir__, __all__ = front_door(
    __name__, KINDS | {"classifier": "rewards.language:classifier"}
)
