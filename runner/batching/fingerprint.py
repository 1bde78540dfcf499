"""Telling whether a split still holds the same examples."""

import itertools
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from runner.batching.source import Source
from runner.store.files import tensor_bytes
from runner.terminal import log

ENOUGH_PROBES = 32
QUICK_SECONDS, MOST_SECONDS = 0.01, 0.5


def digest_of(content: Any) -> str:
    digest = xxhash.xxh3_64()

    def add(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(tensor_bytes(value))
        elif isinstance(value, Mapping):
            add(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, list | tuple):
            digest.update(b"[")
            if value and type(value[0]) is int and all(type(item) is int for item in value):
                digest.update(repr(value).encode())
            else:
                for item in value:
                    add(item)
        elif hasattr(value, "__array_interface__"):
            array = np.asarray(value)
            add(array.tolist() if array.dtype == object else array.tobytes())
        elif isinstance(value, bytes):
            digest.update(value)
        elif isinstance(value, int | float | None):
            digest.update(b"%r," % value)
        elif isinstance(value, str):
            # Of a file's path only the name counts, since the data is free to move.
            text = os.path.basename(value) if "/" in value and os.path.isfile(value) else value  # noqa: PTH113, PTH119
            digest.update(text.encode(errors="replace"))

    add(content)
    return digest.hexdigest()


def fingerprint(source: Source) -> dict[str, Any]:
    """The split's size, and digests of as many of its examples as can be read in a moment."""
    began, digests = time.monotonic(), []
    for picks in source.probes():
        digests.append(digest_of(source.examples(picks, 0)))
        limit = QUICK_SECONDS if len(digests) >= ENOUGH_PROBES else MOST_SECONDS
        if time.monotonic() - began > limit and not source.lockstep:
            break
    found = {"size": source.size, "digests": digests}
    if matches(source, found | {"digests": digests[:1]}):
        return found
    log.warning(
        "The %s split gave different examples when read twice, so this run cannot be repeated or "
        "resumed exactly. Draw from the global generators of torch, numpy.random or random: the "
        "runner seeds those.",
        source.name,
    )
    return found | {"digests": []}


def matches(source: Source, saved: Mapping[str, Any]) -> bool:
    probes = itertools.islice(source.probes(), len(saved["digests"]))
    digests = [digest_of(source.examples(picks, 0)) for picks in probes]
    return bool(source.size == saved["size"] and digests == saved["digests"])
