_target_: runner.datasets.IdxImages
path: /usr/share/datasets/fashion-mnist  # where Debian's dataset-fashion-mnist puts the IDX files
label_names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
val_fraction: 0.1  # of the training set
seed: ${seed}
folds: null  # k-fold: the number of folds, which replaces val_fraction
fold: 0  # the fold that is the validation split, from 0
