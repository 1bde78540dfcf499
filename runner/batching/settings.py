"""How examples become batches."""

from dataclasses import dataclass
from typing import Any

from runner.settings import BadValue, Settings


@dataclass(kw_only=True)
class Batching(Settings):
    """See docs/config.md for each setting."""

    batch_size: int = 64
    max_tokens: int | None = None
    workers: int = 0
    sampler: Any = None
    shuffle: bool = True
    buckets: bool = False
    largest_first: bool = False
    drop_last: bool = False
    epoch_size: int | None = None
    pool: int = 4096
    padding: Any = None
    pad_to: Any = None
    pad_multiple: int = 1

    positive = ("batch_size", "max_tokens", "epoch_size", "pool", "pad_multiple")
    not_negative = ("workers",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drop_last and self.max_tokens:
            raise BadValue("drop_last", True, "has no meaning with max_tokens. Leave one out.")
