sampler:
  _target_: runner.batching.Weighted
  weights: ${ref:dataset.train.weights}
