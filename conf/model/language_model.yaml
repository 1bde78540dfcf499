_target_: runner.models.LanguageModel
vocabulary_size: ${ref:dataset.vocabulary_size}
width: 128
heads: 4
hidden: 512
layers: 4
dropout: 0.0
