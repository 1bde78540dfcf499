_target_: runner.models.TextClassifier
vocabulary_size: ${ref:dataset.vocabulary_size}
num_classes: ${ref:dataset.num_classes}
width: 64
heads: 4
hidden: 128
layers: 1
dropout: 0.1
