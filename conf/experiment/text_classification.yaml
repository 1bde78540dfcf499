# @package _global_
# A small model for a table of texts and labels.
defaults:
  - /callbacks/examples
  - override /dataset: labelled_text
  - override /model: text_classifier
  - override /scheduler: cosine

dataset: {lowercase: true}
batching: {buckets: true}
optimizer: {lr: 2e-3}
scheduler: {warmup: 20steps}
trainer: {max_epochs: 4}
checkpoints: {monitor: val/accuracy}
