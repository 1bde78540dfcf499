_target_: runner.datasets.ImageFolder
path: ???  # holds a folder for each class, or train, val and test folders that do
size: 32  # or [height, width]; each image is scaled to cover this and cropped at the centre
grey: false
flip: false  # mirror half of the training images, anew each epoch
val_fraction: 0.15  # each is held out only if the split has no folder
test_fraction: 0.15
seed: ${seed}
folds: null  # k-fold: the number of folds, which replaces val_fraction
fold: 0  # the fold that is the validation split, from 0
