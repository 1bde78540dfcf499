"""Run a sweep of many tiny trials, and check MLflow's runs and the sweep's memory.

python benchmarks/many_trials.py [TRIALS]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

MEGABYTE = 1 << 20
ALLOWED_GROWTH_MEGABYTES = 20


def main(trials: int) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        uri = f"sqlite:///{home}/outputs/mlflow.db"
        overrides = [
            f"seed=range({trials})",
            "trainer.max_epochs=1",
            "run=s",
            f"tracking.uri={uri}",
        ]
        began = time.perf_counter()
        with (home / "output").open("w") as output:
            sweep = psutil.Popen(
                [sys.executable, "-m", "runner", "-m", *overrides],
                cwd=home,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            memory = watch(sweep, home / "s", [trials * tenths // 10 for tenths in (1, 5, 9)])
        seconds, used = time.perf_counter() - began, os.times()
        logs = [path.read_text() for path in [home / "output", *home.glob("s/**/run.log")]]
        locked = sum(log.count("database is locked") for log in logs)
        runs = nested_runs(uri)
    cpu = used.children_user + used.children_system
    print(f"{trials} trials in {seconds:.1f} s, {cpu:.1f} s of CPU; exit status {sweep.returncode}")
    print(f"nested runs in MLflow: {dict(runs)}; locked-database errors: {locked}")
    for done, (own, companion, files) in memory.items():
        print(f"after {done} trials: sweep {own} MB, {files} open files; companion {companion} MB")
    first, *_, last = memory.values()
    growth = max(last[0] - first[0], last[1] - first[1])
    if sweep.returncode or locked or runs != {"FINISHED": trials}:
        sys.exit(logs[0][-2000:])
    if growth > ALLOWED_GROWTH_MEGABYTES:
        sys.exit(f"Memory grew by {growth} MB.")


def watch(sweep: psutil.Popen, folder: Path, marks: list[int]) -> dict[int, tuple[int, int, int]]:
    """At each count of ended trials: the sweep's and its companion's memory, and its open files."""
    seen = {}
    while sweep.poll() is None:
        time.sleep(0.25)
        if marks and len(list(folder.glob("*/result.json"))) >= marks[0]:
            with suppress(psutil.Error):
                companion = next(p for p in sweep.children() if "companion" in str(p.cmdline()))
                sizes = [each.memory_info().rss // MEGABYTE for each in (sweep, companion)]
                seen[marks.pop(0)] = sizes[0], sizes[1], sweep.num_fds()
    return seen


def nested_runs(uri: str) -> Counter[str]:
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiments = [each.experiment_id for each in client.search_experiments()]
    runs = client.search_runs(experiments, max_results=50_000)
    return Counter(run.info.status for run in runs if "mlflow.parentRunId" in run.data.tags)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
