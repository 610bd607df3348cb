# Five-token prompts for roberta-large as a classifier, on RLPrompt's five 16-shot splits.
note: >-
  Each task is one split, with 16 training and 16 validation rows for each label. The reward
  "right" is accuracy; training and validation use the right label's probability in its place.

max_samples: 4000
runs: [{name: compose, learner: compose}]
compose: {max_tokens: 5}
evaluation: {test_inputs: null, test_samples: 1}

tasks:
  sst-2-100: &sst
    corpus: sst-2-100
    model: {name: FacebookAI/roberta-large, labels: {0: " terrible", 1: " great"}}
    template: "{input} {prompt} <mask> ."
    rewards: {right: {kind: exact}}
    training_rewards: {right: {kind: label_probability}}
    training_precision: int7
    instruction: It was
    published_prompts: {RLPrompt: AgentMediaGradeOfficials Grade}
  sst-2-13: {<<: *sst, corpus: sst-2-13}
  sst-2-21: {<<: *sst, corpus: sst-2-21}
  sst-2-42: {<<: *sst, corpus: sst-2-42}
  sst-2-87: {<<: *sst, corpus: sst-2-87}

  trec-100: &trec
    <<: *sst
    corpus: trec-100
    model:
      name: FacebookAI/roberta-large
      labels: {0: " Description", 1: " Entity", 2: " Expression", 3: " Human", 4: " Location", 5: " Number"}
    published_prompts: {}
  trec-13: {<<: *trec, corpus: trec-13}
  trec-21: {<<: *trec, corpus: trec-21}
  trec-42: {<<: *trec, corpus: trec-42}
  trec-87: {<<: *trec, corpus: trec-87}
