defaults: [/settings/idx@_here_, _self_]  # see runner/datasets/settings.py
_target_: runner.datasets.IdxImages
path: /usr/share/datasets/fashion-mnist  # where Debian's dataset-fashion-mnist puts the IDX files
label_names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
