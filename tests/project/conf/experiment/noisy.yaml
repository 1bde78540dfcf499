# @package _global_
# All that makes a resume hard.
defaults:
  - tags
  - /evaluator/periodic
  - /callbacks/early_stopping
  - override /scheduler: cosine
  - _self_

dataset: {noise: 0.3}
model: {dropout: 0.2, batch_norm: true}
trainer: {average: 0.9, clip_norm: 1.0}
scheduler: {warmup: 3steps}
evaluator: {periodic: {every: 3steps, batches: 2}}
