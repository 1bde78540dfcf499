"""An MLflow run that is sent its points in one call an epoch, as the tuned peers have it."""

import time
from collections.abc import Mapping
from typing import Any

import mlflow
from mlflow.entities import Metric


class Points:
    def __init__(self, params: Mapping[str, Any]) -> None:
        self.run_id = mlflow.start_run().info.run_id
        mlflow.log_params(params)
        self.waiting: list[Metric] = []

    def add(self, scores: Mapping[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        self.waiting += [Metric(name, float(score), now, step) for name, score in scores.items()]

    def send(self) -> None:
        if self.waiting:
            mlflow.MlflowClient().log_batch(self.run_id, self.waiting)
        self.waiting = []

    def close(self, checkpoints: bool) -> None:
        self.send()
        if checkpoints:
            mlflow.log_artifacts("checkpoints", "checkpoints")
        mlflow.end_run()
