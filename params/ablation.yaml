# What each learner reaches as it draws outputs, and what each part of the search buys.
note: >-
  One seed, with the models of the cpu profile. Seeds differ by about 10 in the product, so smaller
  gaps mean little. A “no-” row is “small-search” without one part: its scouts, which screen the
  vocabulary for new tokens; its shortlist of tokens to start from; or its floor of 0.55 on style.

max_samples: 6000
runs:
  - {learner: search, method: product, max_samples: 17000, training_rewards: false, floors: &floor {style: 0.55}}
  - {name: small-search, learner: search, method: product, floors: *floor}
  - {name: no-scouts, learner: search, method: product, floors: *floor, search: {scouts: 0}}
  - {name: no-shortlist, learner: search, method: product, floors: *floor, search: {shortlist: null}}
  - {name: no-floor, learner: search, method: product}
  - name: random-search  # one race among random prompts from the shortlist
    learner: search
    method: product
    floors: *floor
    search: {rounds: 1, candidates: 256}
  - {name: sql, method: product, max_samples: 12000}
  - name: sql-paper  # the paper's settings, but one prompt for all inputs, and 8 outputs for each
    method: product
    max_samples: 12000
    sql:
      prompts: 8
      samples: 8
      top_k: 50
      repeats: true
      shortlist: null
      replay: 0
      rescale_states: false
      shared_noise: false

sql:  # as in the cpu profile
  repeats: false
  learning_rate: 5.0e-5
  shortlist: {per_reward: 32, common: 8, growth: 3}

evaluation:
  test_inputs: 512
  test_samples: 1
  figure_inputs: 8
  volume_samples: 16
  curve_points: 3
  curve_inputs: 256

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
      content: {kind: bertscore, model: FacebookAI/roberta-large}
      style:
        kind: stand-in
        model: distilbert/distilbert-base-uncased
        label: shakespearean
        corpus: shakespeare
        pairs: 4800
      sentiment:
        kind: classifier
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
    training_rewards:
      content: {kind: bertscore, model: distilbert/distilroberta-base}
    published_prompts:  # the best of the paper's three, in the cpu profile
      hvi: " thou WhereasYe WhereasOY"
