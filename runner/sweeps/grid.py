"""A sweep whose trials are all known at the start."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from runner.sweeps.outcome import Outcome
from runner.sweeps.trial import Trial
from runner.sweeps.watcher import Score


class Plan(Protocol):
    """Chooses a sweep's trials."""

    trials: list[Trial]  # Those that this command has asked for so far, done or not.
    total: int
    most_at_once: int
    prunes: bool
    waiting: deque[Trial]  # Those of `trials` that have yet to start.

    def has_more(self) -> bool: ...

    def next(self) -> Trial | None: ...

    def judge(self, trial: Trial, score: Score) -> bool: ...

    def ended(self, outcome: Outcome) -> None: ...


class Grid:
    prunes = False

    def __init__(self, trials: Iterable[Trial], is_done: Callable[[Trial], bool]) -> None:
        self.trials = list(dict.fromkeys(trials))
        self.total = self.most_at_once = len(self.trials)
        self.waiting = deque(trial for trial in self.trials if not is_done(trial))

    def has_more(self) -> bool:
        return bool(self.waiting)

    def next(self) -> Trial | None:
        return self.waiting.popleft()

    def judge(self, trial: Trial, score: Score) -> bool:
        return False

    def ended(self, outcome: Outcome) -> None:
        """No result changes a grid."""
