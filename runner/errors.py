"""Errors that are shown as a message, with no traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Bad input or settings. The message names the cause and the next step."""


class Interrupted(BaseException):
    """A signal stopped the work. Not an `Exception`, so that users' handlers let it through."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def suggest(wrong: object, valid: Iterable[object]) -> str:
    """A sentence that offers the valid name nearest to `wrong`, or else lists them."""
    names = [str(name) for name in valid]
    if nearest := difflib.get_close_matches(str(wrong), names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {listed(names)}." if names else ""


def listed(items: Iterable[object], most: int = 12) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. "
            f"In the runner's checkout, run: pip install '.[{extra}]'"
        ) from error
