"""Numbers as tensors. torch converts a Python number anew in each operation, and its backward."""

from functools import lru_cache

import torch
from torch import Tensor


@lru_cache(maxsize=1024)
def as_float32(number: int) -> Tensor:
    """Shared by all callers, so it must not be changed."""
    return torch.tensor(number, dtype=torch.float32, device="cpu")
