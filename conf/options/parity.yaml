# @package _global_
parity:  # null is the default that docs/checks.md gives
  pairs: null  # some of onednn, channels_last, bf16, gpu, compile
  reference: null  # a _target_ or a ${ref:model.LAYER}, in place of the configured model
  candidate: null  # a _target_ to hold against the reference, in place of the pairs
  layout: null  # the candidate's names for the reference's weights, or a _target_ that maps them
  inputs: null  # shapes to draw, such as [8,16], in place of the dataset's batches
  rounds: null
  updates: null  # after which the weights are compared
  modes: null  # training, inference or both
  dropout: null  # true leaves it on, for two modules that draw the same masks
  tolerance: null  # in place of the one that follows the dtype
  worst: null  # how many of a tensor's worst elements to print
