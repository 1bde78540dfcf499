# @package _global_
defaults:
  - override /dataset: fashion
  - override /model: cnn
  - override /scheduler: cosine
model: {channels: [16, 64], batch_norm: true, dropout: 0.1}
task: {label_smoothing: 0.1}
optimizer: {lr: 3e-3}
scheduler: {warmup: 100steps}
batching: {batch_size: 128}
trainer: {max_epochs: 5}
checkpoints: {monitor: val/accuracy}
