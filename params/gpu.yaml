# The paper's protocol, cut to a twelfth of its steps. docs/reproducing.md says how to fit it to yours.
extends: paper.yaml
note: The paper's models, corpora and step, with a twelfth of its steps.

max_samples: 1_043_008  # 1,000 steps of 8 x 128, and 12 validations of 99 x 16
sql: {validations: 12, validation_samples: 16}
evaluation: {test_samples: 16, figure_samples: 32, volume_inputs: 16}
