# @package _global_
# A few steps and a few validation batches, untracked: does it run at all?
trainer: {max_steps: 5, test_split: null}
evaluator: {val: {batches: 2, fixed: true}}
tracking: {enabled: false, every: 1step}
