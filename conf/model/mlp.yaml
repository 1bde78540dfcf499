_target_: runner.models.MLP
input_shape: ${ref:dataset.input_shape}  # of one example; a number will do
outputs: ${ref:dataset.num_outputs}
hidden: [256, 256]
layer_norm: true
dropout: 0.0
