# @package _global_
# A model of characters. dataset.path is Tiny Shakespeare's input.txt, or any text file.
defaults:
  - override /dataset: plain_text
  - override /model: language_model
  - override /task: language_modelling
  - override /scheduler: cosine

dataset: {units: characters, test_fraction: 0.0}
batching: {batch_size: 12}
optimizer:
  lr: 2e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  groups:
    no_decay: {max_dims: 1, weight_decay: 0.0}
scheduler: {warmup: 100steps, final: 0.1}
trainer: {max_epochs: null, max_steps: 2000, clip_norm: 1.0}
evaluator: {val: {every: 500steps, batch_size: 64}}
