# @package _global_
# Train on one batch and score that same batch, untracked: can the loss reach zero?
batching:
  max_tokens: null
  epoch_size: null
  sampler:
    _target_: runner.batching.OneBatch
    split: ${ref:dataset.train}
    size: ${batching.batch_size}
trainer: {max_epochs: null, max_steps: 200, test_split: null}
evaluator: {val: {split: train, every: 20steps, batch_size: null, batches: 1, fixed: true}}
callbacks: {early_stopping: null}
tracking: {enabled: false, every: 20steps}
