"""Starting the processes of a command that runs a model."""

import gc
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from runner.engine.world import Placement, launch

if TYPE_CHECKING:
    from runner.engine.world import World


def import_engine() -> None:
    """Load torch and the engine, and keep the collector from ever looking through them again."""
    gc.disable()
    importlib.import_module("runner.config.objects")
    importlib.import_module("runner.engine.trainer")
    gc.freeze()
    gc.enable()


def on_every_process(values: dict[str, Any], work: Callable[["World"], None]) -> None:
    """Call `work` with the world on each of the job's processes. `values` is the checked config."""
    import_engine()
    from runner.engine.world import World

    def join(placement: Placement) -> None:
        world = World(values["trainer"]["device"], placement)
        work(world)
        world.close()

    launch(join, values["trainer"]["processes"])
