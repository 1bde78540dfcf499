# @package _global_
predict:
  features: []  # layers whose outputs are written too, by their names in model.named_modules()
