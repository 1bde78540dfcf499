# @package _global_
evaluate:
  patience: 30min  # with watch=true: the silence after which a trainer on another machine counts as dead
  same_data: true  # refuse a split that has changed since training, unless dataset.* is overridden
