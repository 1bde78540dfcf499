"""This project alone: each command at a usual size, and at ten times it."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.jobs import ONE_WEIGHT, TRAIN, own, runner_command
from benchmarks.measure import Failed, measure, points
from benchmarks.terms import BATCH_SIZE

SCALES = (1, 10)
SMOKE_SHRINK = 100
FEATURES = 64
POINTS_A_STEP = 25
Commands = dict[str, str]  # They run in order, in one folder.


def _experiment(examples: int, hidden: str = "[256]", whole: bool = True) -> str:
    return (
        f"{TRAIN} trainer.test_split=null {own('dataset', 'generated.classes')} "
        f"+dataset.examples={examples} +dataset.features={FEATURES} +dataset.whole={whole} "
        f"model.input_shape={FEATURES} model.outputs=10 model.hidden={hidden}"
    )


def _resume(steps: int, more: int = 10) -> str:
    """Only a few steps more, so that the time is that of resuming."""
    return f"run=run trainer.max_epochs=2 trainer.max_steps={steps + more}"


def _commands(examples: int, processes: int = 1, whole: bool = True) -> Commands:
    experiment = f"{_experiment(examples, whole=whole)} trainer.processes={processes}"
    return {
        "train": f"{experiment} run=run",
        "evaluate": "command=evaluate run=run split=test",
        "predict": "command=predict run=run split=test output=predictions.jsonl",
        "resume": _resume(math.ceil(examples / BATCH_SIZE)),
        "check": f"command=check {experiment}",
    }


def _sweep(trials: int) -> Commands:
    return {"sweep": f"-m {_experiment(6400)} seed=range({trials})"}


def _many_points(count: int) -> Commands:
    steps = count // POINTS_A_STEP
    many = f"+callbacks.many={{_target_:benchmarks.tasks.ManyPoints,count:{POINTS_A_STEP}}}"
    return {
        "train": f"{ONE_WEIGHT} +dataset.examples={steps} {many} tracking.enabled=false run=run",
        "sync": "command=sync run=run",
        "resume": f"{_resume(steps)} tracking.enabled=true",
    }


def _large_model(megabytes: int) -> Commands:
    width, steps = math.isqrt(megabytes * 10**6 // 4), 2
    return {
        "train": f"{_experiment(steps * BATCH_SIZE, f'[{width},{width}]')} run=run",
        "resume": _resume(steps, more=1),
        "evaluate": "command=evaluate run=run split=test",
    }


# By name: the usual size, its unit, and the commands for a size.
CASES: dict[str, tuple[int, str, Callable[[int], Commands]]] = {
    "one": (50_000, "examples, 1 process", _commands),
    "two": (50_000, "examples, 2 processes", partial(_commands, processes=2)),
    "plain": (50_000, "examples, plain `__getitem__`", partial(_commands, whole=False)),
    "sweep": (4, "trials", _sweep),
    "points": (100_000, "metric points", _many_points),
    "model": (50, "MB of weights", _large_model),
}


def measurements(options: Namespace) -> Iterator[dict[str, Any]]:
    for case in options.cases:
        usual, _, commands = CASES[case]
        usual = max(usual // SMOKE_SHRINK, 2) if options.smoke else usual
        for scale in (SCALES[:1] if options.smoke else SCALES) * options.repeats:
            labels = {"case": case, "usual": usual, "scale": scale}
            with TemporaryDirectory() as folder:
                for name, overrides in commands(usual * scale).items():
                    if name == "train" or name in (options.commands or [name]):
                        found = _once(overrides, Path(folder), options.timeout)
                        yield labels | {"command": name} | found


def _once(overrides: str, folder: Path, timeout: float) -> dict[str, Any]:
    try:
        found = measure(runner_command(overrides.split()), folder, timeout, {})
    except Failed as failure:
        return {"error": str(failure)}
    return found | {"points": points(folder, "*")}
