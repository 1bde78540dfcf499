# @package _global_
evaluate:
  patience: 30min  # with watch=true: the silence after which a trainer on another machine counts as dead
