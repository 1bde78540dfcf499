# @package _global_
defaults:
  - override /dataset: plain_text
  - override /model: lora
  - override /task: language_modelling
  - override /scheduler: cosine

dataset: {pretrained: distilbert/distilgpt2, context: 64, val_fraction: 0.01, test_fraction: 0.0}
batching: {batch_size: 8}
optimizer: {lr: 2e-3}
scheduler: {warmup: 2steps}
trainer: {processes: 2, max_epochs: null, max_steps: 40, clip_norm: 1.0}
evaluator: {val: {every: 20steps}}
