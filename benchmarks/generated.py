"""Generated data and a one-weight model, written as a user would. Peers share them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Rows:
    """A plain dataset: one example at a time."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.targets = inputs, labels

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"inputs": self.inputs[index], "label": self.targets[index]}


class WholeRows(Rows):
    """Gathers a whole batch at once."""

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        at = torch.as_tensor(indices)
        return {
            "inputs": self.inputs.index_select(0, at),
            "label": self.targets.index_select(0, at),
        }


def classes(examples: int, features: int, whole: bool) -> dict[str, Rows]:
    """Ten classes. The test split is as large as the training one, to give scoring real work."""
    inputs = torch.rand(examples, features, generator=torch.Generator().manual_seed(0))
    labels, kind = inputs[:, :10].argmax(1), WholeRows if whole else Rows
    sizes = {"train": examples, "val": examples // 10, "test": examples}
    return {name: kind(inputs[:size], labels[:size]) for name, size in sizes.items()}


def line(examples: int) -> dict[str, Rows]:
    inputs = torch.linspace(-1, 1, examples)[:, None]
    sizes = {"train": examples, "val": 1, "test": 1}
    return {name: WholeRows(inputs[:size], 2 * inputs[:size]) for name, size in sizes.items()}


def one_weight() -> nn.Module:
    return nn.Linear(1, 1, bias=False)
