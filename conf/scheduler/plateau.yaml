_target_: runner.Plateau
warmup: null
monitor: ${checkpoints.monitor}
mode: ${checkpoints.mode}
patience: 3epochs
gamma: 0.1
