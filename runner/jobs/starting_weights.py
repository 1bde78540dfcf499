"""`init=`: starting a run from the weights of another, or of a file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.engine.learner import Learner
from runner.engine.optimizers import matching
from runner.errors import UserError
from runner.jobs.checkpoint_choice import one_trained
from runner.store.checkpoint import Checkpoint, Damaged, steps_in
from runner.store.folder import RunFolder


def initialise(learner: Learner, source: Path, ignore: Sequence[str]) -> None:
    weights = learner.world.from_main(lambda: one_trained(None, source).weights)
    keys = {*weights["model"], *learner.model.state_dict()}
    try:
        learner.load_weights({"model": weights["model"]}, matching(keys, ignore, "init_ignore"))
    except UserError as error:
        error.add_note("Name those that are to keep their fresh values with init_ignore=[NAME].")
        raise


def run_of(path: Path) -> RunFolder | None:
    """The run that is at a path, or that holds the checkpoint or the checkpoint's file there."""
    inside = [p.parent for p in path.resolve().parents[:2] if p.name == "checkpoints"]
    return next((run for run in map(RunFolder, [path, *inside]) if run.is_run()), None)


def has_whole_checkpoint(folder: RunFolder) -> bool:
    for step in steps_in(folder):
        with suppress(Damaged):
            return bool(Checkpoint.at(folder, step))
    return False
