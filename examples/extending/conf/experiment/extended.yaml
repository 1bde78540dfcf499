# @package _global_
task:
  _target_: extensions.task
callbacks:
  drift:
    _target_: extensions.Drift
    every: 1epoch
checkpoints:
  monitor: val/worst
trainer:
  max_epochs: 4
