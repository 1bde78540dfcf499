defaults:
  - /settings/evaluator@periodic
  - _self_

periodic:
  every: 100steps
  batches: 8
