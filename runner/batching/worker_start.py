"""Forking a loader worker, again if it never wakes.

A child inherits the locks that other threads held at the fork. In Python 3.11 a thread of gloo's
can hold the interpreter's own just after an exchange, and the child then hangs inside `os.fork`.
"""

from multiprocessing import Pipe
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

PATIENCE_SECONDS = (5, 10, 60, 600)  # For each try. It grows, since a machine may only be slow.


class _Worker(ForkProcess):
    """It touches no queue until its parent has answered, so one that is given up holds nothing."""

    _ends: Any

    @staticmethod
    def _Popen(worker: Any) -> Any:
        for seconds in PATIENCE_SECONDS:
            parent, child = worker._ends = Pipe()
            with parent, child:
                forked = ForkProcess._Popen(worker)
                if parent.poll(seconds):
                    parent.send_bytes(parent.recv_bytes())
                    return forked
                forked.kill()
                forked.wait()
        raise RuntimeError("No loader worker would start. Load without any: batching.workers=0.")

    def run(self) -> None:
        parent, child = self._ends
        parent.close()  # So that the wait ends if the parent dies.
        try:
            with child:
                child.send_bytes(b"awake")
                child.recv_bytes()
        except (EOFError, ConnectionError):
            return
        super().run()


class WatchfulFork(ForkContext):
    Process = _Worker
