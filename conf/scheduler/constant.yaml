_target_: runner.Constant
warmup: null
