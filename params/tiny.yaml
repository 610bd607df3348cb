# For testing code with no downloads. First build its models: `python params/tiny_models.py`.
note: Tiny random models, for testing the code. The numbers mean nothing.

seeds: [0]
runs: [{method: average}, {method: product}, {method: hvi}, {method: mgda}]
max_samples: 96

sql:
  policy: ../outputs/tiny-models/causal
  hidden_size: 32
  prompts: 6
  samples: 3
  learning_rate: 0.03
  shortlist: {per_reward: 4, common: 4}
  replay: 1
  validations: 2
  validation_inputs: 4
  validation_samples: 2

search:
  tokenizer: ../outputs/tiny-models/causal
  shortlist: {per_reward: 4, common: 4}
  candidates: 16
  gradient_steps: 4
  auditions: 16
  finalists: 3

evaluation:
  test_inputs: 6
  test_samples: 2
  figure_inputs: 4
  figure_samples: 2
  volume_inputs: 2
  volume_samples: 8
  curve_points: 2
  curve_inputs: 4
  fluency: {name: ../outputs/tiny-models/causal, precision: float32}

tasks:
  style:
    corpus: style-sample
    model: {name: ../outputs/tiny-models/causal, max_new_tokens: 8, precision: float32}
    template: '{prompt} "{input}" "'
    stop: paper
    rewards:
      content: &content
        kind: bertscore
        model: ../outputs/tiny-models/encoder
        layer: 1
        baseline: 0.3
        precision: float32
      style:
        kind: stand-in
        model: ../outputs/tiny-models/encoder
        label: shakespearean
        corpus: style-sample
        pairs: 64
        learning_rate: 0.001
        precision: float32
      sentiment: &sentiment
        kind: classifier
        model: ../outputs/tiny-models/sentiment
        label: positive
        precision: float32
    second_opinions:
      style:
        kind: classifier
        model: ../outputs/tiny-models/style
        label: shakespearean
        precision: float32
    instruction: "Rewrite in the style of Shakespeare:"
    published_prompts:
      hvi: " thou WhereasYe WhereasOY"
    copy_baseline: true

  translation:
    corpus: translation-sample
    model: {name: ../outputs/tiny-models/seq2seq, max_new_tokens: 8, precision: float32}
    template: "{prompt} {input}"
    rewards:
      content: *content
      BLEU: {kind: bleu, tokenize: char}  # a random model has few words right
      sentiment: *sentiment
    instruction: "translate to English:"
    transfer_model: {name: ../outputs/tiny-models/causal, max_new_tokens: 8, precision: float32}
