_target_: project.Tagger
tokens: ${ref:dataset.train.num_tokens}
tags: ${ref:dataset.train.num_tags}
width: 32
