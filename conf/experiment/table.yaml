# @package _global_
defaults:
  - override /dataset: table
  - override /task: table
model: {hidden: [128, 128], layer_norm: false}
trainer: {max_epochs: 40}
