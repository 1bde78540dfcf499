_target_: runner.datasets.LabelledText
text: text  # the names of the columns
target: label
group: null  # rows that agree in this column stay in one split
max_length: null  # in tokens; null is the pretrained model's limit, if any
truncate: false  # true shortens a longer text; false refuses it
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
units: subwords  # words, characters or subwords
max_vocabulary: 8000
min_count: 1
lowercase: false
pretrained: null  # a Hugging Face model whose tokenizer is used in place of a fitted one
