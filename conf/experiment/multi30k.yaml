# @package _global_
# German to English. dataset.path is the folder data/task1/raw of Multi30k.
defaults:
  - /callbacks/examples
  - override /dataset: parallel
  - override /model: translator
  - override /task: translation
  - override /scheduler: cosine

dataset: {source: de, target: en, test_name: test_2016_flickr, max_vocabulary: 3500, lowercase: true}
model: {dropout: 0.0}  # four epochs are too few to need it
batching: {max_tokens: 1200}
optimizer:
  lr: 3e-3
  betas: [0.9, 0.98]
  weight_decay: 0.1
  groups:
    embeddings: {match: ["*embedding.weight"], lr: 9e-3}
    no_decay: {max_dims: 1, weight_decay: 0.0}
scheduler: {warmup: 200steps, final: 0.0}
trainer: {max_epochs: 4}
evaluator: {val: {batch_size: 128}}
checkpoints: {monitor: val/bleu}
