early_stopping:
  _target_: runner.callbacks.EarlyStopping
  patience: 5  # evaluations, or a duration such as 3epochs
  monitor: null  # null follows checkpoints.monitor
  mode: null
  min_delta: 0.0
