_target_: toys.Tagger
tokens: ${ref:dataset.train.num_tokens}
tags: ${ref:dataset.train.num_tags}
width: 8
dropout: 0.0
batch_norm: false
