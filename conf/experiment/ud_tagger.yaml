# @package _global_
# Parts of speech. dataset.path is the folder of a Universal Dependencies treebank.
defaults:
  - /callbacks/examples
  - override /dataset: conllu
  - override /model: tagger
  - override /task: tagging
  - override /scheduler: cosine

batching: {batch_size: 32, buckets: true}
optimizer: {lr: 6e-3}
scheduler: {warmup: 50steps, final: 0.0}
trainer: {max_epochs: 4}
evaluator: {val: {batch_size: 128}}
checkpoints: {monitor: val/accuracy}
