# @package _global_
defaults:
  - override /dataset: images
  - override /model: cnn
  - override /scheduler: cosine
# No batch norm: its running statistics are still wrong after the few steps of a small folder.
model: {dropout: 0.2}
batching: {batch_size: 32}
