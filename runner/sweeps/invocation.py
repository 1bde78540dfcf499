"""What the command line tells a sweep. It travels through Hydra as the task function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Invocation:
    task: Callable[[Any], None]
    overrides: list[str]  # As typed, on top of those that the sweep's folder has saved.
    completed: Callable[[list[str]], list[str]]  # Adds what one trial's overrides imply.
    config_dir: str | None

    def __call__(self, config: Any) -> None:
        self.task(config)
