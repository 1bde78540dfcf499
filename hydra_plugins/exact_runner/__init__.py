"""The runner's sweeper and launcher. Hydra loads this at every start, so it imports little."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper


class TrialSweeper(Sweeper):
    """A grid, or the search that `search=` chooses."""

    def __init__(self, params: Any) -> None:
        self.params = [f"{key}={value}" for key, value in (params or {}).items()]

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.given = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        from runner.sweeps.entry import sweep

        sweep(*self.given, self.params)


class ParallelLauncher(Launcher):
    """Trials in forked processes on this machine. `launch` serves the other sweepers."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from runner.sweeps.entry import Batches

        self.batches = Batches(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[Any]:
        return self.batches.launch(job_overrides)


_store = ConfigStore.instance().store
_store("trials", {"_target_": f"{__name__}.TrialSweeper", "params": None}, "hydra/sweeper")
_store("parallel", {"_target_": f"{__name__}.ParallelLauncher"}, "hydra/launcher")
