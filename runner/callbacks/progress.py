"""Showing how far training has come."""

from typing import Self

from runner.engine.step import Step
from runner.terminal import Bar, log, number

SCORES_A_LINE = 3


class ProgressBar:
    """A bar with the time left, or plain lines off a terminal; and a line for each evaluation."""

    every_process = False

    def __enter__(self) -> Self:
        self._bar, self._loss = Bar("training"), ""
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def __call__(self, step: Step) -> None:
        progress = step.progress
        if "train/loss" in step.metrics:
            self._loss = f"  train/loss {number(step.metrics['train/loss'])}"
        for name in step.evaluated:
            scores = [
                f"{key} {number(score)}"
                for key, score in step.metrics.items()
                if key.startswith(f"{name}/") and isinstance(score, float)
            ]
            epoch = f"epoch {progress.epoch}, " if progress.epoch_ended else ""
            log.info("%sstep %d: %s", epoch, progress.step, "  ".join(scores[:SCORES_A_LINE]))
        if self._bar.due():
            self._bar.show(step.training.fraction_done(), f"step {progress.step}{self._loss}")
