"""Finding the operation that first gives NaN in a backward pass."""

import torch

from runner.engine.step import Step


class DetectAnomalies(torch.autograd.detect_anomaly):
    """torch's anomaly detection around the whole of training. It is slow."""

    def __call__(self, step: Step) -> None:
        """Being entered is all that it takes."""
