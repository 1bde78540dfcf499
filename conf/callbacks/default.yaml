# Set one to null to turn it off.
epoch_time:
  _target_: runner.callbacks.epoch_time
eval_time:
  _target_: runner.callbacks.eval_time
throughput:
  _target_: runner.callbacks.Throughput
  every: ${tracking.every}
learning_rate:
  _target_: runner.callbacks.LearningRate
  every: ${tracking.every}
grad_norm:
  _target_: runner.callbacks.GradientNorm
  every: ${tracking.every}
system:
  _target_: runner.callbacks.SystemUse
  every: 10s
progress:
  _target_: runner.callbacks.ProgressBar
