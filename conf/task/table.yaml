# Classification or regression, as dataset.kind has it.
_target_: runner.tasks.suited_to_table
dataset: ${ref:dataset}
classification: {}  # options of that task, as in +task.classification.average=binary
regression: {}
