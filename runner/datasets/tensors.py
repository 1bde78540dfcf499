"""A split that sits in memory as tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Tensors:
    """Fields with one row an example. A batch costs one `index_select` a field."""

    def __init__(self, **fields: Tensor) -> None:
        self.fields = fields
        if "label" in fields:
            self.labels = fields["label"]

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.__getitems__([index]).items()}

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Tensor]:
        # NumPy reads a list of ints several times faster than torch.tensor does.
        chosen = torch.from_numpy(np.array(indices, np.int64))
        return {name: rows.index_select(0, chosen) for name, rows in self.fields.items()}
