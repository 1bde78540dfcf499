# @package _global_
defaults:
  - override /dataset: diabetes
  - override /task: regression
model: {hidden: [64], layer_norm: false}
trainer: {max_epochs: 40}
