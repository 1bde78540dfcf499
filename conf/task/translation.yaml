_target_: runner.tasks.Translation
vocabulary: ${ref:dataset.target_vocabulary}
label_smoothing: 0.1
beam: 4  # 1 is greedy
length_penalty: 1.0  # hypotheses are ranked by log-probability / length ** length_penalty
length_ratio: 1.5  # an output has at most length_ratio * its source's tokens + extra_length
extra_length: 10
scores: [bleu, chrf]  # also wer, cer
lowercase: ${oc.select:dataset.lowercase,false}  # whether the scores ignore case
