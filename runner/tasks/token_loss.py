"""Cross-entropy that counts real tokens."""

import torch.nn.functional as F
from torch import Tensor

from runner.datasets.labels import IGNORED
from runner.metrics.mean import Mean
from runner.tasks.supervised import at_least_float32


def token_loss(
    logits: Tensor, targets: Tensor, real: Tensor | None = None, smoothing: float = 0.0
) -> Mean:
    """The mean over targets that are `real` and not IGNORED. Classes are on the last axis."""
    if real is not None:
        targets = targets.masked_fill(~real, IGNORED)
    total = F.cross_entropy(
        at_least_float32(logits.flatten(0, -2)),
        targets.flatten(),
        ignore_index=IGNORED,
        reduction="sum",
        label_smoothing=smoothing,
    )
    return Mean(total, (targets != IGNORED).sum())
