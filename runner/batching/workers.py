"""Loader processes, on torch's `DataLoader`."""

import signal
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.batching.worker_start import WatchfulFork
from runner.errors import UserError
from runner.signals import STOP_SIGNALS

T = TypeVar("T")
R = TypeVar("R")


def mapped(
    work: Callable[[T], R], items: Iterable[T], workers: int, pin: bool = False
) -> Generator[R, None, None]:
    """`map`, in order, running ahead in worker processes if there are any."""
    if workers:
        yield from _loaded(_Work(work), workers, sampler=items, pin_memory=pin)
    else:
        yield from map(work, items)


def read_ahead(read: Callable[[], Iterator[R]]) -> Generator[R, None, None]:
    """Run an iterator in one worker process."""
    return _loaded(_Reader(read), 1)


@dataclass
class _Work:
    work: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.work(item)
        except UserError as error:
            return error  # The loader would bury its message in a traceback.


@dataclass
class _Reader(IterableDataset[Any]):
    read: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.read()
        except UserError as error:
            yield error


def _loaded(dataset: Any, workers: int, **options: Any) -> Generator[Any, None, None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        results: Any = iter(
            DataLoader(
                dataset,
                batch_size=None,
                num_workers=workers,
                collate_fn=_unchanged,
                worker_init_fn=_leave_signals_to_the_trainer,
                generator=torch.Generator(),
                multiprocessing_context=WatchfulFork(),
                **options,
            )
        )
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        # These workers ignore SIGTERM, so one that is stuck in an example would hold up the exit.
        results._shutdown_workers()
        for worker in results._workers:
            worker.kill()


def _unchanged(result: Any) -> Any:
    return result


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Slurm and Ctrl-C signal every process, and the trainer needs its workers to end the step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
