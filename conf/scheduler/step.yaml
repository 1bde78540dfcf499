_target_: runner.Stepwise
warmup: null
every: 10epochs
gamma: 0.1
