"""Visiting the followed folders again and again, and delivering those that changed."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.errors import UserError
from runner.store.folder import RunFolder
from runner.tracking.courier import has_entry
from runner.tracking.progress import Progress

if TYPE_CHECKING:
    from runner.tracking.delivery import Delivery
    from runner.tracking.store import Store

PAUSE_SECONDS = 2.0
HURRIED_PAUSE_SECONDS = 0.3


@dataclass
class Followed:
    folder: RunFolder
    revive: bool
    delivery: "Delivery | None" = None  # Dropped once the run has ended.
    stamp: object = None  # What the folder's files looked like when last delivered.
    served: int = 0  # The latest `wait` that it has been dealt with for.
    failure: str | None = None


class Rounds:
    """One thread calls `run`; another calls the rest, which the store can never hold up."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.progress = Progress()
        self._followed: list[Followed] = []
        self._notices: list[str] = []
        self._store: Store | None = None
        self._waits = 0
        self._fatal: str | None = None
        self._wake = threading.Event()
        self._round_ended = threading.Event()

    def follow(self, path: Path, revive: bool) -> None:
        self._followed.append(Followed(RunFolder(path), revive))

    def wait(self, while_waiting: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Wait until all that the folders hold now is delivered, or progress stops."""
        self._waits += 1
        self.progress.restart_clock()
        self._wake.set()
        while self._unserved() and not self._fatal and not self.progress.stalled():
            while_waiting()
            self._round_ended.wait(HURRIED_PAUSE_SECONDS)
            self._round_ended.clear()
        missing = {
            str(each.folder.path): self._fatal or each.failure or "it does not answer"
            for each in self._followed
            if (each.failure or each.served < self._waits) and has_entry(each.folder)
        }
        notices, self._notices[:] = list(dict.fromkeys(self._notices)), []
        return {"missing": missing, "notices": notices}

    def outlive_job(self) -> None:
        """The job is gone. Deliver until what it left running has ended too.

        A run that starts again meanwhile has a companion of its own.
        """
        for each in self._followed:
            settle(each.folder)  # Now, so that the folder tells the truth even if MLflow is away.
        orphaned = time.time()
        while not self.wait()["missing"] and any(
            each.delivery and each.delivery.reading.started < orphaned for each in self._followed
        ):
            time.sleep(HURRIED_PAUSE_SECONDS)
        for each in self._followed:
            settle(each.folder)

    def abandon(self, error: Exception) -> None:
        self._fatal = cause_of(error)
        self._round_ended.set()

    def close(self) -> None:
        if self._store:
            self._store.close()

    def run(self) -> None:
        from runner.tracking.store import Store

        self._store = store = Store(self.uri, self.progress, self._notices.append)
        while True:
            self._wake.clear()
            for each in list(self._followed):
                self._visit(each, store)
            if not any(each.failure for each in self._followed):
                self.progress.forget()
            self._round_ended.set()
            self._wake.wait(HURRIED_PAUSE_SECONDS if self._unserved() else PAUSE_SECONDS)

    def _unserved(self) -> bool:
        return any(each.served < self._waits for each in self._followed)

    def _visit(self, each: Followed, store: "Store") -> None:
        from runner.tracking.delivery import Delivery

        waits = self._waits
        try:
            if each.stamp is None or each.delivery:
                with self.progress.local_work():
                    settle(each.folder)
            stamp = stamp_of(each.folder), store.identity()
            if (stamp != each.stamp or each.failure) and has_entry(each.folder):
                each.delivery = each.delivery or Delivery(each.folder, store, each.revive)
                if each.delivery.deliver():
                    each.delivery = None
                    stamp = stamp[0], store.identity()
                each.stamp = stamp
            each.failure, each.served = None, waits
        except UserError as error:  # Trying again would not help.
            each.failure, each.served = str(error), waits
        except Exception as error:
            each.failure = cause_of(error)


def settle(folder: RunFolder) -> None:
    """Record the end of a job that died. A folder that cannot be written is delivered as it is."""
    with suppress(OSError, ValueError):
        if folder.journal.path.exists() and not folder.result_path.exists():
            folder.settle()


def stamp_of(folder: RunFolder) -> int:
    """A number that changes when any file directly in the folder does."""
    with suppress(OSError):
        files = [path.stat() for path in folder.path.iterdir() if path != folder.lock_path]
        return hash(frozenset((file.st_ino, file.st_size, file.st_mtime_ns) for file in files))
    return time.monotonic_ns()


def cause_of(error: BaseException) -> str:
    """The innermost error, in one line: MLflow wraps a refused connection in four others."""
    while inner := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = inner
    return re.sub(r"\s+", " ", str(error) or type(error).__name__)[:500]
