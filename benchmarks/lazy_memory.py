"""Peak memory of a short translation run on training files of 200 MB and of 2 GB.

python benchmarks/lazy_memory.py [OVERRIDE ...]

The files are generated in a temporary folder, which needs 4 GB, and are removed afterwards.
"""

import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEGABYTES = (200, 2000)


def sentences() -> bytes:
    """About a megabyte of lines of 10 to 30 words."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(2000)]
    lines = (" ".join(draw.choices(words, k=draw.randint(10, 30))) + "\n" for _ in range(8333))
    return "".join(lines).encode()


def measure(folder: Path, megabytes: int, overrides: list[str]) -> float:
    block = sentences()
    for language in ("a", "b"):
        (folder / f"val.{language}").write_bytes(b"".join(block.splitlines(keepends=True)[:16]))
        with (folder / f"train.{language}").open("wb") as file:
            for _ in range(megabytes):
                file.write(block)
    command = [
        *(sys.executable, "-m", "runner", "dataset=parallel", "model=translator"),
        *("task=translation", f"dataset.path={folder}", "dataset.source=a", "dataset.target=b"),
        *("dataset.units=words", "trainer.max_steps=20", "tracking.enabled=false", *overrides),
    ]
    began = time.monotonic()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(
        f"{len(block) * megabytes / 1e6:,.0f} MB a file, {len(block.splitlines()) * megabytes:,} "
        f"lines: peak {peak:.0f} MB, {time.monotonic() - began:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU",
        flush=True,
    )
    return peak


def main() -> None:
    peaks = []
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            peaks.append(measure(Path(folder), megabytes, sys.argv[1:]))
    print(f"Difference: {peaks[1] - peaks[0]:.0f} MB")


if __name__ == "__main__":
    main()
