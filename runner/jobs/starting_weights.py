"""`init=`: starting a run from the weights of another, or of a file."""

from collections.abc import Sequence
from pathlib import Path

from runner.engine.learner import Learner
from runner.engine.optimizers import matching
from runner.errors import UserError
from runner.jobs.checkpoint_choice import one_trained


def initialise(learner: Learner, source: Path, ignore: Sequence[str]) -> None:
    weights = learner.world.from_main(lambda: one_trained(None, source).weights)
    keys = {*weights["model"], *learner.model.state_dict()}
    try:
        learner.load_weights({"model": weights["model"]}, matching(keys, ignore, "init_ignore"))
    except UserError as error:
        error.add_note("Name those that are to keep their fresh values with init_ignore=[NAME].")
        raise
