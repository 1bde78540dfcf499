# @package _global_
defaults:
  - override /dataset: images
  - override /model: cnn
  - override /scheduler: cosine
model: {channels: [32, 64, 128], batch_norm: true, dropout: 0.2}
