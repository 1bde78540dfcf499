"""python -m benchmarks.peers PEER JOB DATA TUNED: one job in one peer, in the current folder."""

import importlib
import sys

from benchmarks.peers.work import run

peer, job, data, tuned = sys.argv[1:]
run(importlib.import_module(f"benchmarks.peers.{peer}"), job, data, tuned == "True")
