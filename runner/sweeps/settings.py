"""The checked forms of `sweep` and `search`. Their defaults are in conf/."""

from dataclasses import dataclass
from typing import Any

from runner.settings import Settings


@dataclass(kw_only=True)
class SweepSettings(Settings):
    jobs: int | None
    threads: int | None
    stop_on_failure: bool
    preload: bool

    positive = ("jobs", "threads")


@dataclass(kw_only=True)
class SearchSettings(Settings):
    trials: int
    sampler: Any
    pruner: Any

    positive = ("trials",)
