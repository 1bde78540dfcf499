"""Telling objects whose behaviour is known from those of users and other libraries."""

from typing import Any


def is_from(thing: Any, *packages: str) -> bool:
    """Whether a function, or an object's own class, is defined in one of the packages."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in packages
