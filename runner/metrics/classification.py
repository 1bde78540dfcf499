"""Accuracy, precision, recall, F1 and the confusion matrix.

Each takes `outputs` and `labels`. Labels are class ids of any shape. Outputs are predicted ids of
that shape, or scores with one more axis, the last, for the classes. Places whose label equals
`ignore_index` count for nothing. No step here reads a tensor, so a GPU is never waited for.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from runner.errors import UserError, suggest
from runner.metrics.artifacts import Matrix
from runner.metrics.averaged import Averaged
from runner.metrics.gathered import Gathered
from runner.metrics.mean import Mean

AVERAGES = ("macro", "micro", "weighted", "binary")
MOST_DENSE_CLASSES = 256
USUAL_PADDING = -100  # torch's losses leave it out unasked, so it is easily forgotten.


class Accuracy(Averaged):
    """The share of labels that are among the `k` highest scores. Lower ids win ties."""

    mode = "max"

    def __init__(
        self, outputs: Tensor, labels: Tensor, *, k: int = 1, ignore_index: int | None = None
    ) -> None:
        labels = _whole(labels)
        if ignore_index != USUAL_PADDING and not labels.is_cuda and USUAL_PADDING in labels:
            raise UserError(
                f"Accuracy found the label {USUAL_PADDING}, and would count it as a mistake. "
                f"If it marks what should not be scored, set ignore_index={USUAL_PADDING}."
            )
        if k == 1:
            right = _predicted(outputs, labels) == labels
        elif k > 1 and outputs.shape[:-1] == labels.shape:
            right = _among_highest(outputs, labels, k)
        else:
            raise UserError(f"Accuracy with k={k} needs k above 0 and a score for each class.")
        if ignore_index is None:
            self.mean = Mean(right.sum(), labels.numel())
        else:
            counted = labels != ignore_index
            self.mean = Mean((right & counted).sum(), counted.sum())


class _ClassScore:
    """Keeps the confusion matrix's diagonal, row sums and column sums: three numbers a class.

    The averages are scikit-learn's. "macro" is over the classes that occur or are predicted,
    "binary" scores class 1 alone, and a class with nothing to divide by scores 0.
    """

    mode = "max"
    # The score is hits / (a * true + (1 - a) * predicted), with `a` given here.
    weight_of_true: float

    def __init__(
        self,
        outputs: Tensor,
        labels: Tensor,
        *,
        num_classes: int | None = None,
        average: str = "macro",
        ignore_index: int | None = None,
    ) -> None:
        if average not in AVERAGES:
            raise UserError(f"There is no average {average!r}. {suggest(average, AVERAGES)}")
        classes, true, predicted = _pairs(outputs, labels, num_classes, ignore_index)
        if average == "binary" and classes != 2:
            raise UserError(f"average=binary needs 2 classes, not {classes}. Use macro.")
        hits = torch.where(true == predicted, true, classes)
        self.counts = torch.stack([_histogram(ids, classes) for ids in (hits, true, predicted)])
        self.average = average

    def __add__(self, other: Self) -> Self:
        pooled = copy.copy(self)
        pooled.counts = self.counts + other.counts.to(self.counts.device)
        return pooled

    def compute(self) -> float:
        counts = self.counts.cpu().double()
        if not counts.any():
            return math.nan
        if self.average == "micro":
            counts = counts.sum(1, keepdim=True)
        elif self.average == "binary":
            counts = counts[:, 1:]
        hits, true, predicted = counts
        scores = (hits / torch.lerp(predicted, true, self.weight_of_true)).nan_to_num()
        weights = true if self.average == "weighted" else (true + predicted).sign()
        return float((scores * weights).sum() / weights.sum().clamp(min=1))


class Precision(_ClassScore):
    weight_of_true = 0.0


class Recall(_ClassScore):
    weight_of_true = 1.0


class F1(_ClassScore):
    weight_of_true = 0.5


class Confusion:
    """How often each class was taken for each other. It computes to a `Matrix`."""

    def __init__(
        self,
        outputs: Tensor,
        labels: Tensor,
        *,
        num_classes: int | None = None,
        label_names: Sequence[Any] | None = None,
        ignore_index: int | None = None,
    ) -> None:
        classes, true, predicted = _pairs(outputs, labels, num_classes, ignore_index)
        cells = (true * classes + predicted).clamp(max=classes**2)
        self.classes = classes
        self.label_names = label_names
        # With many classes, one number an example is far less than one a cell.
        dense = classes <= MOST_DENSE_CLASSES
        self.counts: Any = _histogram(cells, classes**2) if dense else Gathered(_counted, cells)

    def __add__(self, other: Self) -> Self:
        counts = other.counts
        pooled = copy.copy(self)
        pooled.counts = self.counts + (
            counts.to(self.counts.device) if isinstance(counts, Tensor) else counts
        )
        return pooled

    def compute(self) -> Matrix:
        if isinstance(self.counts, Gathered):
            counted = self.counts.compute()
        else:
            counted = enumerate(self.counts.tolist())
        names = [] if self.label_names is None else list(self.label_names)
        return Matrix(
            [str(name) for name in (*names, *range(len(names), self.classes))],
            [
                [*divmod(cell, self.classes), n]
                for cell, n in counted
                if n and cell < self.classes**2
            ],
        )


def _counted(cells: Tensor) -> list[tuple[int, int]]:
    distinct, counts = cells.unique(return_counts=True)
    return list(zip(distinct.tolist(), counts.tolist(), strict=True))


def _predicted(outputs: Tensor, labels: Tensor) -> Tensor:
    if outputs.ndim == labels.ndim + 1 and outputs.shape[:-1] == labels.shape:
        if outputs.shape[-1] == 1:
            raise UserError(
                f"Outputs of shape {tuple(outputs.shape)} are scores for one class, which would "
                "always be the one predicted. For one logit give (logits[..., 0] > 0).long(), "
                "and for a column of ids give ids[..., 0]."
            )
        return outputs.argmax(-1)
    if outputs.shape == labels.shape and not outputs.is_floating_point():
        return outputs
    raise UserError(
        f"Outputs of shape {tuple(outputs.shape)} and type {outputs.dtype} do not fit labels of "
        f"shape {tuple(labels.shape)}. Give integer class ids of the labels' shape, or scores "
        "with the classes on one more, last axis."
    )


def _among_highest(scores: Tensor, labels: Tensor, k: int) -> Tensor:
    """Ties and NaN rank as in `argmax`. How `topk` ranks them is not defined."""
    scores = scores.detach().nan_to_num(math.inf, math.inf, -math.inf)
    ids = torch.arange(scores.shape[-1], device=scores.device)
    label = labels.clamp(0, len(ids) - 1).unsqueeze(-1)
    own = scores.gather(-1, label)
    ahead = torch.where(ids < label, scores >= own, scores > own).sum(-1)
    return (ahead < k) & (label.squeeze(-1) == labels)


def _whole(labels: Tensor) -> Tensor:
    if labels.is_floating_point() and not labels.is_cuda and labels.frac().any():
        raise UserError(
            "The labels have fractions, so they are not class ids. Round them, or for a "
            "probability for each class give labels.argmax(-1)."
        )
    return labels.long()


def _pairs(
    outputs: Tensor, labels: Tensor, classes: int | None, ignore_index: int | None
) -> tuple[int, Tensor, Tensor]:
    """The number of classes, then flat true and predicted ids; that number marks ignored places."""
    true, predicted = _whole(labels).flatten(), _predicted(outputs, labels).flatten().long()
    if classes is None:
        if outputs.shape == labels.shape:
            raise UserError("Predicted ids do not show how many classes exist. Pass num_classes.")
        classes = outputs.shape[-1]
    pairs = torch.stack([true, predicted])
    ignored = None if ignore_index is None else true == ignore_index
    if not pairs.is_cuda:
        check_class_ids(pairs if ignored is None else pairs[:, ~ignored], classes)
    if ignored is not None:
        pairs = pairs.masked_fill(ignored, classes)
    return classes, pairs[0], pairs[1]


def check_class_ids(ids: Tensor, classes: int) -> None:
    if not ids.numel():
        return
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0:
        raise UserError(
            f"Found the label {lowest}, but the {classes} classes are numbered from 0. "
            f"If it marks what should not be scored, set ignore_index={lowest}."
        )
    if highest >= classes:
        raise UserError(
            f"Found the label {highest}, which needs {highest + 1} classes, but the model has "
            f"outputs for {classes}. Give the model one output a class, and number them from 0."
        )


def _histogram(ids: Tensor, size: int) -> Tensor:
    """Count each id below `size`. Unlike `bincount`, this does not wait for a GPU."""
    return ids.new_zeros(size + 1).scatter_add_(0, ids, torch.ones_like(ids))[:size]
