"""Choosing the task that suits a table's target."""

from collections.abc import Mapping
from typing import Any

from runner.errors import UserError
from runner.tasks.classification import Classification
from runner.tasks.regression import Regression


def suited_to_table(
    dataset: Any, classification: Mapping[str, Any], regression: Mapping[str, Any]
) -> Classification | Regression:
    """The task for the `kind` of the table's target, with the options given for that kind."""
    if not hasattr(dataset, "kind"):
        raise UserError("task=table needs dataset=table. Use task=classification or regression.")
    if dataset.kind == "regression":
        return Regression(dataset, **regression)
    return Classification(dataset, **classification)
