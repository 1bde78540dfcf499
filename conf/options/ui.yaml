# @package _global_
ui:
  port: null  # null is 5000, or any free port if that one is taken
