# The paper's protocol, cut to a night on one GPU. docs/reproducing.md says how to fit it to yours.
note: The paper's models, corpora and step, with a twelfth of its steps.

seeds: [0, 1, 2]
runs: [{method: average}, {method: product}, {method: hvi}, {method: mgda}]
max_samples: 1_043_008  # 1,000 steps of 8 x 128, and 12 validations of 99 x 16

sql:
  policy: distilbert/distilgpt2
  conditioned: true
  prompt_length: 5
  hidden_size: 2048
  rescale_states: false
  top_k: 50
  prompts: 8
  samples: 128
  shared_noise: false
  best_of: 1
  reward_scale: 100
  reward_shift: -20
  learning_rate: 5.0e-5
  max_grad_norm: 5
  polyak: 0.001
  shortlist: null
  replay: 0
  validations: 12
  validation_inputs: 99
  validation_samples: 16

evaluation:
  test_inputs: null  # all
  test_samples: 16
  figure_inputs: 100
  figure_samples: 32
  volume_inputs: 16
  volume_samples: 128

tasks:
  style:
    about: >-
      GPT-2 rewrites a modern sentence. The rewards are keeping its content, sounding like
      Shakespeare, and a positive sentiment.
    corpus: shakespeare
    model: {name: openai-community/gpt2, top_k: 10, temperature: 1}
    template: '{prompt} "{input}" "'
    stop: paper
    rewards:
      content: &content {kind: bertscore, model: FacebookAI/roberta-large, layer: 17}
      style:
        kind: classifier
        model: notaphoenix/shakespeare_classifier_model
        label: shakespearean
      sentiment: &sentiment
        kind: classifier
        model: cardiffnlp/twitter-roberta-base-sentiment-latest
        label: positive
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
    model: {name: google/flan-t5-small, top_k: 10, temperature: 1}
    template: "{prompt} {input}"
    rewards:
      content: *content
      BLEU: {kind: bleu, order: 1}
      sentiment: *sentiment
    instruction: "translate to English:"
    transfer_model: google/flan-t5-base
