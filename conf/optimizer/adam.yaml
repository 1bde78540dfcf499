defaults:
  - adamw
  - _self_

_target_: runner.Adam
weight_decay: 0.0
