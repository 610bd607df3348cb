# The `compose` learner on the paper's two tasks, with guards against the ways to game them.
note: >-
  Prompts of an instruction, examples and learned tokens. The rewards "no copy" and "no echo" are
  guards, 0 or 1 for each output, so the product is a guarded product. The paper's prompts have five
  tokens, and these up to 80. The classifiers are the stand-ins of the cpu profile.

seeds: [0, 1, 2]
runs:
  - name: compose
    learner: compose
    tasks: [style]
    max_samples: 3100  # its instruction took 16,894 more
    floors: {style: 0.4, no echo: 0.9}  # the race aims about 0.13 higher
    compose:
      instruction: &searched "\u0652 Ye behold\u064e hath"  # seed 0 of the cpu profile's search
      examples: 2  # each one more costs style
      max_opening: 0.25
  - name: compose
    learner: compose
    tasks: [translation]
    max_samples: 2400
    floors: {no echo: 0.93}
    compose: {tokens: 2, examples: 2}

compose:
  max_tokens: 80
  shortlist: {per_reward: 24, common: 16}

evaluation:
  test_inputs: 320
  test_samples: 1
  figure_inputs: 8
  figure_samples: 2
  volume_samples: 16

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
      no copy: {kind: not_copied}
      no echo: {kind: not_echoed}  # quoting an example would pass for style
    training_rewards:
      # BERTScore does not notice a new first word, so a copy with "Ye" in its place would win.
      no copy: &stricter {kind: not_copied, skip: 1}
    second_opinions:
      no copy: *stricter
      style:
        kind: stand-in
        model: distilbert/distilroberta-base
        label: shakespearean
        corpus: shakespeare
        skip: 4800
        pairs: 4800
    instruction: "Rewrite in the style of Shakespeare:"
    published_prompts:  # the paper's Table 2
      product: " whereinWhereasWhereas whereinYe"
      hvi: " thou WhereasYe WhereasOY"
      mgda: "Whereas ye untoWhereasð"
    other_prompts:
      search: *searched  # also the best of its three seeds
    copy_prefixes: {O: "O, "}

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
      no echo: {kind: not_echoed, letters: 5}
    training_rewards:
      content: {kind: bertscore, model: distilbert/distilroberta-base}
    instruction: "translate to English:"
    other_prompts:
      search: "correctlyAnd Und awesome und"
