# roberta-large as a classifier, with learned label words, on RLPrompt's five 16-shot splits.
note: >-
  Each task is one split, with 16 training and 16 validation rows for each label. The reward
  "right" is accuracy; training and validation use the right label's probability in its place.
  Every row has label words that were fitted to its prompt. RLPrompt keeps its words fixed.

max_samples: 2000
runs:
  - {name: product, learner: compose, method: product}
  - name: average
    learner: compose
    method: average
    choose_by: average
    tasks: [trec-100, trec-13, trec-21, trec-42, trec-87]
compose: {max_tokens: 5}
evaluation: {test_inputs: null, test_samples: 1, figure_inputs: 1, volume_samples: 1}

tasks:
  sst-2-100: &sst
    about: roberta-large labels a film review as 0 (negative) or 1 (positive).
    corpus: sst-2-100
    model: {name: FacebookAI/roberta-large, labels: learn}
    template: "{input} {prompt} <mask> ."
    rewards: {right: {kind: exact}}
    training_rewards: {right: {kind: label_probability}}
    instruction: It was
  sst-2-13: {<<: *sst, corpus: sst-2-13}
  sst-2-21: {<<: *sst, corpus: sst-2-21}
  sst-2-42: {<<: *sst, corpus: sst-2-42}
  sst-2-87: {<<: *sst, corpus: sst-2-87}

  trec-100: &trec
    <<: *sst
    about: >-
      roberta-large labels what a question asks for: 0 (a description), 1 (an entity),
      2 (an abbreviation), 3 (a person), 4 (a place) or 5 (a number).
    corpus: trec-100
  trec-13: {<<: *trec, corpus: trec-13}
  trec-21: {<<: *trec, corpus: trec-21}
  trec-42: {<<: *trec, corpus: trec-42}
  trec-87: {<<: *trec, corpus: trec-87}
