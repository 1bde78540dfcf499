"""Saving state in files that load without running any pickled code."""

import collections
import copy
import io
import pathlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.errors import UserError, listed

# Inert containers that state often holds, beyond those that torch allows by itself.
HARMLESS: list[Any] = [
    collections.deque,
    collections.defaultdict,
    *(dict, list, int, float, str, frozenset, range),
    (pathlib.PosixPath, "pathlib.PosixPath"),
    pathlib.PosixPath,
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdSU"},
]


def map_tensors(convert: Callable[[Tensor], Any], value: Any, other: Any = None) -> Any:
    """Rebuild nested containers with each tensor converted, and all else passed through `other`."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (dict, collections.OrderedDict, list, tuple):
        if isinstance(value, dict):
            return type(value)({k: map_tensors(convert, v, other) for k, v in value.items()})
        return type(value)(map_tensors(convert, item, other) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(convert, item, other) for item in value))
    return other(value) if other else value


def snapshot(state: Any) -> Any:
    """A copy in host memory that further training cannot change."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state, copy.deepcopy)


def check_saveable(state: Any, owner: str) -> None:
    """Refuse now what could be saved but never loaded again."""
    buffer = io.BytesIO()
    try:
        torch.save(map_tensors(lambda tensor: None, state), buffer)
        buffer.seek(0)
        with _allowing_harmless():
            refused = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    except Exception as error:
        refused = [f"something that cannot be saved ({error})"]
    if refused:
        raise UserError(
            f"The state of {owner} holds {listed(refused)}. A checkpoint never loads code, so have "
            "state_dict return only tensors, arrays, numbers, texts, and lists and dicts of these."
        )


def save_state(state: Any, path: Path) -> None:
    with path.open("wb") as file:  # Through a file object, a full disk raises a plain OSError.
        torch.save(state, file)


def load_state(path: Path, mmap: bool = False) -> Any:
    with _allowing_harmless():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _allowing_harmless() -> AbstractContextManager[None]:
    return torch.serialization.safe_globals(HARMLESS)
