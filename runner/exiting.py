"""What a process owes its user's code before it ends, without the interpreter's slow teardown."""

import atexit
import gc
import io
import sys
import threading
import types
from contextlib import suppress


def forget_exit_handlers() -> None:
    """In a forked process: what was inherited is the parent's to clean up."""
    atexit._clear()
    gc.freeze()


def run_exit_handlers() -> None:
    """Join threads, run `atexit` handlers and finalisers, and flush every open file."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    finalised = {kind for kind in kinds if _has_python_finaliser(kind)}
    files = {kind for kind in kinds if issubclass(kind, io.IOBase)}
    for owner in (each for each in objects if type(each) in finalised):
        with suppress(Exception):
            owner.__del__()
    # Outermost first: text passes to a compressor, which is closed, and then to a buffer.
    for file in sorted((each for each in objects if type(each) in files), key=_depth):
        with suppress(Exception):
            file.close() if _depth(file) == 1 else file.flush()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _has_python_finaliser(kind: type) -> bool:
    return any(isinstance(vars(base).get("__del__"), types.FunctionType) for base in kind.__mro__)


def _depth(file: object) -> int:
    return 0 if isinstance(file, io.TextIOBase) else 2 if type(file).__module__ == "_io" else 1
