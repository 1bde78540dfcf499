# @package _global_
defaults:
  - tags
  - _self_

task: {_target_: trials.Trial, fault: null, leaky: false, note: null, api_key: null}
dataset: {noise: 0.3}
model: {dropout: 0.2}
