# A real study on a laptop, in some hours. docs/parameters.md explains each line.
note: >-
  The real corpora, with a thousandth of the paper's outputs. The classifiers are stand-ins, so
  compare with the paper's published prompts as scored here, not with the paper's Table 1.

seeds: [0, 1, 2]
runs:
  - {method: average}
  - {method: product}
  - {method: hvi}
  - {method: mgda}
  - learner: search
    method: product
    max_samples: 17000  # what two cores draw in 20 minutes
    training_rewards: false
    floors: {style: 0.55}  # copying the input would win on the bare product
max_samples: 12000

sql:
  prompts: 32
  samples: 4
  repeats: false
  learning_rate: 5.0e-5
  shortlist: {per_reward: 32, common: 8, growth: 3}
  replay: 3
  validations: 5
  validation_inputs: 100

evaluation:
  test_inputs: 1024
  test_samples: 1
  figure_inputs: 48
  figure_samples: 8
  volume_inputs: 6
  volume_samples: 128

tasks:
  style:
    about: >-
      GPT-2 rewrites a modern sentence. The rewards are keeping its content, sounding like
      Shakespeare, and a positive sentiment.
    corpus: shakespeare
    max_train_words: 14
    model: {name: openai-community/gpt2}
    template: '{prompt} "{input}" "'
    stop: paper
    rewards:
      content: &content {kind: bertscore, model: FacebookAI/roberta-large}
      style:
        kind: stand-in
        model: distilbert/distilbert-base-uncased
        label: shakespearean
        corpus: shakespeare
        pairs: 4800
      sentiment: &sentiment
        kind: classifier
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
    training_rewards: &cheaper
      content: {kind: bertscore, model: distilbert/distilroberta-base}
    second_opinions:
      style:
        kind: stand-in
        model: distilbert/distilroberta-base
        label: shakespearean
        corpus: shakespeare
        skip: 4800
        pairs: 4800
    instruction: "Rewrite in the style of Shakespeare:"
    published_prompts:  # the paper's Table 2; scored as baselines, never used in training
      product: " whereinWhereasWhereas whereinYe"
      hvi: " thou WhereasYe WhereasOY"
      mgda: "Whereas ye untoWhereasð"
    copy_baseline: true
    transfer_model: distilbert/distilgpt2

  translation:
    about: >-
      flan-T5-small translates German into English. The rewards are the reference's content, its
      words (unigram BLEU), and a positive sentiment.
    corpus: iwslt2017
    max_train_words: 14
    model: {name: google/flan-t5-small}
    template: "{prompt} {input}"
    rewards:
      content: *content
      BLEU: {kind: bleu}
      sentiment: *sentiment
    training_rewards: *cheaper
    instruction: "translate to English:"
    transfer_model: google/flan-t5-base
