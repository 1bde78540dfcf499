"""Timing a whole process, and reading what it left."""

import compileall
import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
STORE = "outputs/mlflow.db"
SAMPLE_SECONDS = 0.5  # Reading a process's share of memory takes milliseconds of a busy core.


class Failed(Exception):
    pass


def compile_sources() -> None:
    """An installed package has its bytecode, as the peers do."""
    for package in ("runner", "hydra_plugins", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=2)


def measure(
    arguments: list[str], folder: Path, timeout: float, variables: dict[str, str], status: int = 0
) -> dict[str, float]:
    """Run Python in `folder`, which must end with `status`.

    The peak is the larger of the biggest process's own, and the highest sample of the whole
    tree's memory, in which a page that processes share counts once.
    """
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("MLFLOW")}
    common = {"PYTHONPATH": str(ROOT), "MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1"}
    samples, ended, log = [0], threading.Event(), folder / "output.log"

    def watch(root: psutil.Process) -> None:
        while not ended.wait(SAMPLE_SECONDS):
            total = 0
            for each in _tree(root):
                with suppress(psutil.Error):  # It ended meanwhile.
                    total += each.memory_full_info().pss
                    if time.perf_counter() - began > timeout:
                        each.kill()
            samples.append(total)

    with log.open("wb") as output:
        load, began = os.getloadavg()[0], time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=inherited | common | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    threading.Thread(target=watch, args=[psutil.Process(process.pid)], daemon=True).start()
    _, waited, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(waited)
    ended.set()
    if process.returncode != status:
        cause = f"over {timeout:g} s" if seconds > timeout else f"exit status {process.returncode}"
        raise Failed(f"{cause}\n{log.read_text(errors='replace')[-1500:]}")
    return {"seconds": seconds, "peak": max(*samples, usage.ru_maxrss * 1024) / 1e6, "load": load}


def _tree(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [root, *root.children(recursive=True)]
    return []


def results(folder: Path) -> list[dict[str, Any]]:
    """Those of the runs in a folder. A sweep's own is left out, for its trials'."""
    paths = list(folder.rglob("result.json"))
    trials = (path for path in paths if not path.with_name("summary.csv").exists())
    return [json.loads(path.read_bytes()) for path in trials]


def points(folder: Path, name: str) -> int:
    """How many MLflow has of the metrics whose name fits a glob."""
    if not (folder / STORE).exists():
        return 0
    with closing(sqlite3.connect(folder / STORE)) as store:
        return store.execute("SELECT count(*) FROM metrics WHERE key GLOB ?", [name]).fetchone()[0]
