_target_: runner.Cosine
warmup: null
length: null  # null is the whole run
final: 0.01  # the last rate, as a fraction of optimizer.lr
