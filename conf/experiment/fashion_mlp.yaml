# @package _global_
defaults:
  - override /dataset: fashion
  - override /scheduler: cosine
model: {hidden: [256, 128], layer_norm: false}
optimizer: {lr: 3e-3}
scheduler: {warmup: 100steps}
batching: {batch_size: 128}
trainer: {max_epochs: 10}
checkpoints: {monitor: val/accuracy}
