_target_: toys.load
train: 50
val: 23
test: 11
noise: 0.0
stream: false
shards: false
