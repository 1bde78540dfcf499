_target_: runner.datasets.Tabular
path: ???  # CSV, TSV, JSON Lines or Parquet, gzipped or not
target: ???  # the column to predict
kind: auto  # or classification, regression
val_path: null  # a file for the split, in place of a fraction of path
test_path: null
val_fraction: 0.15
test_fraction: 0.15
stratify: true  # each class keeps its share of every split
group: null  # rows that agree in this column stay in one split; it is not a feature
seed: ${seed}
folds: null  # k-fold: the number of folds, which replaces val_fraction
fold: 0  # the fold that is the validation split, from 0
ignore: []  # columns that are not features
categorical: []  # columns of numbers that are codes, such as a postcode
max_categories: 100  # of one column; its rarer values share one more
missing: [NA, N/A, n/a, "#N/A", NaN, nan, "NULL", "null", "?", '\N']  # besides an empty cell
skip_unlabelled: false  # leave out rows whose target is missing, in place of stopping
decimal: auto  # or point, comma
quotes: true  # false reads quotation marks as plain text
encoding: utf-8
