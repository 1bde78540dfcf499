"""Samplers: functions of seed and epoch that give the epoch's order of examples."""

from typing import Any

import numpy as np

from runner.batching.seeding import generator
from runner.errors import UserError


class Weighted:
    """Draws examples with replacement, in proportion to their weights."""

    def __init__(self, weights: Any, count: int | None = None) -> None:
        weights = np.asarray(weights, dtype=np.float64)
        if weights.ndim != 1 or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
            raise UserError("Sampling takes one finite weight an example, none below 0, not all 0.")
        self.chances = weights / weights.sum()
        self.count = count or len(weights)

    def __len__(self) -> int:
        """The number of examples that the sampler knows of."""
        return len(self.chances)

    def __call__(self, seed: int, epoch: int) -> np.ndarray:
        return generator(seed, "weighted", epoch).choice(len(self), self.count, p=self.chances)


class Balanced(Weighted):
    """Draws each class equally often."""

    def __init__(self, labels: Any, count: int | None = None) -> None:
        _, classes, sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
        super().__init__(1 / sizes[classes], count)
