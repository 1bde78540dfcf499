examples:
  _target_: runner.callbacks.Examples
  count: 3
  source: text  # the fields of an example that are shown beside the task's prediction
  reference: reference
