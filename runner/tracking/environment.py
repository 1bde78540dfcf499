"""The environment variables that MLflow is given. The user's own settings stand."""

import os

FOR_DELIVERY = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # For a hiccup. An outage is for later rounds.
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "OPENBLAS_NUM_THREADS": "1",
}


def silence_telemetry() -> None:
    """Call before importing MLflow."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def prepare_for_delivery() -> None:
    """With its own settings, MLflow would retry a dead server for minutes."""
    os.environ.update(FOR_DELIVERY | os.environ)
