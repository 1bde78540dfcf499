_target_: toys.Tagging
pause: 0.0
