defaults: [/settings/digits@_here_, _self_]  # see runner/datasets/settings.py
_target_: runner.datasets.Digits
