"""Results that are not one number. A metric's `compute` or a callback may return them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """Rows of text and numbers, shown as a table in MLflow."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix, drawn as a picture in MLflow.

    `cells` holds (true class, predicted class, count) for each count above zero.
    """

    labels: Sequence[str]
    cells: Sequence[Sequence[int]]
