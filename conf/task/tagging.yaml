_target_: runner.tasks.Tagging
dataset: ${ref:dataset}  # for its label names, if it has any
inputs: null  # the fields that the model takes; null matches them to its forward
target: tags
label_smoothing: 0.0
