"""The base of datasets whose inputs all have one shape."""

from runner.datasets.splits import LabelledSplits


class ShapedSplits(LabelledSplits):
    """Gives the sizes that a model takes from the data, as `fit` found them."""

    @property
    def input_shape(self) -> list[int]:
        return self.fitted["input_shape"]

    @property
    def num_outputs(self) -> int:
        """One for each class, or one for a target that is a number."""
        return self.num_classes or 1
