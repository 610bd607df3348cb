"""For your own task: more learners, hosted models, judges and export. The paper needs none."""
