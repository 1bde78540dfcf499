# @package _global_
search: null  # a sweep is a grid, unless search=optuna fills this in
