# A task that is not in the paper, written in full: copy this file for your own.
note: Short, positive summaries of 160 model-written reviews. The search keeps its default settings.

max_samples: 6000
runs:
  - {learner: search, method: product}
  - name: random-search  # one race among random prompts from the same shortlist
    learner: search
    method: product
    search: {rounds: 1, candidates: 256}

evaluation: {test_samples: 8}

tasks:
  reviews:
    about: flan-T5-small sums up a review. The rewards are its content, a positive tone, and brevity.
    data: ../notebooks/reviews.csv  # a quarter goes to tests, and a quarter of the rest to validation
    input_column: review
    model: google/flan-t5-small
    rewards:
      content: {kind: bertscore, model: distilbert/distilroberta-base}
      positive:
        kind: classifier
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
      short: {kind: length, most: 10}  # or a function of yours: {kind: function, path: "mine:short"}
    instruction: "Write a short, positive summary:"
