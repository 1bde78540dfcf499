# @package _global_
defaults:
  - override /dataset: mine
  - override /model: mine
  - override /task: mine

optimizer:
  lr: 0.01
trainer:
  max_epochs: 5
checkpoints:
  monitor: val/accuracy
