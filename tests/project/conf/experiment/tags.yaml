# @package _global_
defaults:
  - override /dataset: sentences
  - override /model: toy
  - override /task: tags

trainer: {max_epochs: 3}
batching: {batch_size: 8}
optimizer: {lr: 0.05}
tracking: {enabled: false, every: 2steps}
