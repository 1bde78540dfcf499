_target_: runner.datasets.Conllu
target: upos  # the column with the tags
min_count: 2  # rarer words and characters are unknown
affix: 6  # the characters that are read from each end of a long word
path: ???  # a folder, or one file to divide; null if `train` is given
train: null  # each of these replaces the split's file in the folder
val: null
test: null
test_name: test  # marks the test file in a folder; null for none
val_fraction: 0.1  # held out where there is no validation file
test_fraction: 0.1  # held out of a single file
seed: ${seed}
folds: null
fold: 0
fit_examples: 500000  # the most that a vocabulary is fitted on
