trials: 20  # in all, counted across resumes
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
  n_startup_trials: 5  # drawn at random
  constant_liar: true  # keeps away from the points of running trials
pruner:  # null lets every trial run to its end
  _target_: optuna.pruners.MedianPruner
  n_startup_trials: 3  # must finish before any is pruned
  n_warmup_steps: 2  # the first evaluation at which a trial can be pruned
