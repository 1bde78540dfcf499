_target_: runner.models.CNN
input_shape: ${ref:dataset.input_shape}  # [channels, height, width]
outputs: ${ref:dataset.num_outputs}
channels: [32, 64]
hidden: [128]
batch_norm: false
dropout: 0.0  # after each dense layer
