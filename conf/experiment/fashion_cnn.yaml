# @package _global_
defaults:
  - override /dataset: fashion
  - override /model: cnn
  - override /scheduler: cosine
model: {batch_norm: true, dropout: 0.2}
optimizer: {lr: 3e-3}
scheduler: {warmup: 100steps}
batching: {batch_size: 128}
trainer: {max_epochs: 5}
checkpoints: {monitor: val/accuracy}
