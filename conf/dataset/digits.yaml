_target_: runner.datasets.Digits
val_fraction: 0.1
test_fraction: 0.2
seed: ${seed}
folds: null  # k-fold: the number of folds, which replaces val_fraction
fold: 0  # the fold that is the validation split, from 0
