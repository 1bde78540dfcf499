"""`init=`: starting a run from the weights of another, or of a file."""

from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file

from runner.engine.learner import Learner
from runner.engine.optimizers import matching
from runner.errors import UserError
from runner.store.checkpoint import MANIFEST, Checkpoint, Weights
from runner.store.folder import RunFolder
from runner.store.state import load_state


def initialise(learner: Learner, source: Path, ignore: Sequence[str]) -> None:
    weights = learner.world.from_main(lambda: weights_at(source))
    keys = {*weights["model"], *learner.model.state_dict()}
    try:
        learner.load_weights({"model": weights["model"]}, matching(keys, ignore, "init_ignore"))
    except UserError as error:
        error.add_note("Name those that are to keep their fresh values with init_ignore=[NAME].")
        raise


def weights_at(path: Path) -> Weights:
    """From a run's best checkpoint or else its last, from a checkpoint, or from a weights file."""
    if (run := RunFolder(path)).is_run():
        result = run.result()
        if not (chosen := result["best"] or result["last"]):
            raise UserError(f"The run in {path} has no checkpoint yet.")
        path = run.path / chosen["path"]
    elif path.name == "model.safetensors" and path.with_name(MANIFEST).exists():
        path = path.parent  # Its frozen tensors lie elsewhere.
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run, a checkpoint or a weights file.")
    if path.is_dir():
        return Checkpoint(path, with_state=False).weights()
    try:
        state = load_file(path) if path.suffix == ".safetensors" else load_state(path)
    except Exception as error:
        raise UserError(
            f"{path} cannot be read as weights without running code ({type(error).__name__}). "
            "Save a plain state dict, with safetensors or torch.save."
        ) from error
    if not isinstance(state, dict):
        raise UserError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return {"model": state.get("state_dict", state)}
