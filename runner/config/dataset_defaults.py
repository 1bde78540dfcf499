"""The nodes that the files in conf/dataset/ start from."""

import inspect
from typing import Any

from omegaconf import MISSING

from runner.datasets import settings

DATASETS = {
    "conllu": settings.ConlluSettings,
    "diabetes": settings.DiabetesSettings,
    "digits": settings.DigitsSettings,
    "idx": settings.IdxSettings,
    "images": settings.ImageFolderSettings,
    "labelled_text": settings.LabelledTextSettings,
    "parallel": settings.ParallelSettings,
    "plain_text": settings.PlainTextSettings,
    "table": settings.TableSettings,
}
IN_A_CONFIG = {"path": MISSING, "seed": "${seed}"}


def dataset_defaults(kind: Any) -> dict[str, Any]:
    node = {"_target_": MISSING}  # So that it is printed first.
    for name, parameter in inspect.signature(kind).parameters.items():
        default = MISSING if parameter.default is parameter.empty else parameter.default
        node[name] = IN_A_CONFIG.get(name, default)
    return node
