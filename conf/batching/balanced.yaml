sampler:
  _target_: runner.batching.Balanced
  labels: ${ref:dataset.train.labels}
