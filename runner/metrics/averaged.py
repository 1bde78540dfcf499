"""The base of metrics that are built from outputs and pool as one mean."""

import copy
from typing import Self

from runner.metrics.mean import Mean


class Averaged:
    mean: Mean

    def __add__(self, other: Self) -> Self:
        pooled = copy.copy(self)
        pooled.mean = self.mean + other.mean
        return pooled

    def compute(self) -> float:
        return self.mean.compute()
