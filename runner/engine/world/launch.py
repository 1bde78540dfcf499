"""Starting a job's processes, and ending them all when one fails."""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from runner.engine.world.placement import Placement
from runner.errors import Failure, Interrupted, UserError, headline, report
from runner.exiting import forget_exit_handlers, run_exit_handlers
from runner.signals import StopRequest, handling, interrupt

GRACE_SECONDS = 5  # For the others to notice a failure and finish a checkpoint that they began.


def launch(work: Callable[[Placement], None], processes: int) -> None:
    """Run `work` on every process of the job: those of torchrun or srun, or ones forked here.

    Call it before torch has computed anything, since its threads and CUDA do not survive a fork.
    """
    given = Placement.from_environment()
    if given.size > 1 and processes not in (1, given.size, given.local_size):
        raise UserError(
            f"trainer.processes={processes}, but the launcher started {given.size}. Leave it out."
        )
    if given.size > 1 or processes == 1:
        _work_as(given, work)
        return
    with tempfile.TemporaryDirectory(prefix="runner-") as meeting:
        # Meeting through a file needs no port, so jobs that start at once cannot collide.
        address = f"file://{meeting}/rendezvous"
        _supervise(work, [Placement(n, processes, n, processes, address) for n in range(processes)])


def _work_as(placement: Placement, work: Callable[[Placement], None]) -> None:
    import torch

    if not placement.is_main:
        logging.disable(logging.WARNING)
    forked = placement.rendezvous.startswith("file")
    if placement.local_size > 1 and (forked or "OMP_NUM_THREADS" not in os.environ):
        # srun may already have bound this task to its own cores.
        bound = not forked and len(psutil.Process().cpu_affinity() or ()) < (os.cpu_count() or 1)
        torch.set_num_threads(
            max(1, torch.get_num_threads() // (1 if bound else placement.local_size))
        )
    work(placement)


def _supervise(work: Callable[[Placement], None], placements: list[Placement]) -> None:
    context = multiprocessing.get_context("fork")
    ranks: list[Any] = []
    reports: list[Connection] = []
    request = StopRequest()

    def forward(number: int, frame: Any) -> None:
        request(number, frame)
        for rank in ranks:
            rank.terminate()  # Not SIGINT: with the terminal's own it would count as a second.

    try:
        for placement in placements:
            receiver, sender = context.Pipe(duplex=False)
            ranks.append(context.Process(target=_rank, args=(work, placement, sender, os.getpid())))
            ranks[-1].start()
            sender.close()
            reports.append(receiver)
        with handling(forward):
            failures = _watch(ranks, reports)
    finally:
        for rank in ranks:
            with suppress(psutil.Error):
                for child in psutil.Process(rank.pid).children(True) if rank.is_alive() else ():
                    child.kill()
            rank.kill()
            rank.join()
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1] from None


def _watch(ranks: list[Any], reports: list[Connection]) -> list[tuple[float, BaseException]]:
    """Wait for the ranks, and give their failures with the times at which they happened."""
    failures: list[tuple[float, BaseException]] = []
    running, deadline = dict(enumerate(ranks)), float("inf")
    reported: set[int] = set()
    while running and time.monotonic() < deadline:
        # A rank's loader workers hold its pipes open, so its death shows only when polled for.
        wait([running[n].sentinel if n in reported else reports[n] for n in running], timeout=0.2)
        for number, rank in list(running.items()):
            ended = rank.exitcode is not None
            if number not in reported and reports[number].poll():
                reported.add(number)
                with suppress(EOFError):
                    failures.append(reports[number].recv())
            if ended:
                del running[number]
            if ended and rank.exitcode:
                failures.append((0.0, _death(number, rank.exitcode)))
        if any(not isinstance(error, Interrupted) for _, error in failures):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    return failures


def _death(number: int, status: int) -> Failure:
    if status > 0:
        return Failure(f"Process {number} exited with status {status}.")
    hint = " That often means that memory ran out." if status == -signal.SIGKILL else ""
    return Failure(f"Process {number} was killed by {signal.Signals(-status).name}.{hint}")


def _rank(
    work: Callable[[Placement], None], placement: Placement, sender: Any, parent: int
) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    forget_exit_handlers()
    try:
        with handling(interrupt):
            _work_as(placement, work)
    except BaseException as error:
        when, text = time.monotonic(), report(error)
        if isinstance(error, Interrupted):
            sender.send((when, error))
        elif isinstance(error, UserError):
            sender.send((when, UserError(text)))
        else:
            details = f"Process {placement.rank} failed:\n{text}"
            sender.send((when, Failure(headline(error), details)))
    run_exit_handlers()


def _end_with(parent: int) -> None:
    """Leave no process behind, even if the supervisor is killed outright."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
