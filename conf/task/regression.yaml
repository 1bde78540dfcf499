_target_: runner.tasks.Regression
dataset: ${ref:dataset}  # for the scale of its target, if it has one
inputs: null  # the fields that the model takes; null matches them to its forward
target: null  # the field to predict; null looks for label, labels, target, targets, y
loss: mse  # or mae, huber
