# @package _global_
# Stop at the operation whose backward pass first gives NaN, and show where its forward ran.
callbacks:
  anomalies:
    _target_: runner.callbacks.DetectAnomalies
tracking: {enabled: false}
