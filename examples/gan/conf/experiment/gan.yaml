# @package _global_
dataset: {_target_: gan.ring, size: 2000}
model: {_target_: gan.Gan, width: 64}
task: {_target_: gan.distance}
trainer:
  update: {_target_: gan.Alternating}
  max_epochs: 20
optimizer: {lr: 2e-3, betas: [0.5, 0.999]}
checkpoints: {monitor: val/distance, mode: min}
