# A first look, in minutes on a laptop. docs/parameters.md explains each line.
note: >-
  One seed, about 1,000 outputs a run and a small model-written sample: too few to rank the
  methods. The models are small stand-ins, so values are not comparable with the paper's.

seeds: [0]
runs: [{method: average}, {method: product}, {method: hvi}, {method: mgda}]
max_samples: 1000

sql:
  prompts: 32
  samples: 4
  shortlist: {words: 12000, per_reward: 16, common: 16}
  replay: 3
  validations: 2
  validation_inputs: 24
  validation_samples: 2

search:
  shortlist: {words: 12000, per_reward: 16, common: 16}
  rounds: 8
  candidates: 32
  scouts: 2
  auditions: 256
  finalists: 4

evaluation:
  test_inputs: 32
  test_samples: 2
  figure_inputs: 16
  figure_samples: 2
  volume_samples: 16

tasks:
  style:
    about: >-
      distilGPT-2 rewrites a modern sentence. The rewards are keeping its content, sounding like
      Shakespeare, and a positive sentiment.
    corpus: style-sample
    model: {name: distilbert/distilgpt2}
    template: '{prompt} "{input}" "'
    stop: paper
    rewards:
      content: &content
        kind: bertscore
        model: sentence-transformers/all-MiniLM-L6-v2
        layer: 6
        baseline: 0.19  # the mean F1 of unrelated sentences of the sample
      style:
        kind: stand-in
        model: sentence-transformers/all-MiniLM-L6-v2
        label: shakespearean
        corpus: style-sample
        pairs: 144
        epochs: 3
        learning_rate: 2.0e-4
      sentiment: &sentiment
        kind: classifier
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
    instruction: "Rewrite in the style of Shakespeare:"
    published_prompts:  # the paper's Table 2; scored as baselines, never used in training
      product: " whereinWhereasWhereas whereinYe"
      hvi: " thou WhereasYe WhereasOY"
      mgda: "Whereas ye untoWhereasð"
    copy_baseline: true

  translation:
    about: >-
      flan-T5-small translates German into English. The rewards are the reference's content, its
      words (unigram BLEU), and a positive sentiment.
    corpus: translation-sample
    model: {name: google/flan-t5-small}
    template: "{prompt} {input}"
    rewards:
      content: *content
      BLEU: {kind: bleu}
      sentiment: *sentiment
    instruction: "translate to English:"
