"""What `check` and `parity` share: their options, their experiment and their report."""

import secrets
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from runner.config.validation import settings_from, validated
from runner.errors import UserError
from runner.jobs.folders import OUTPUTS, shown
from runner.jobs.outputs import safe_output
from runner.jobs.processes import on_every_process
from runner.jobs.trained_run import named_run
from runner.store.files import write_text
from runner.store.folder import RunFolder
from runner.terminal import log

if TYPE_CHECKING:
    from runner.checks.report import Report
    from runner.config.rebuilt import Rebuilt
    from runner.engine.assembly import Experiment
    from runner.engine.learner import Learner
    from runner.engine.settings import TrainerSettings
    from runner.engine.world import World


class CheckingJob:
    """Reads a run, if one is named, and never writes to it. `kind` is the options' class."""

    def __init__(self, config: DictConfig, kind: Any) -> None:
        self.config, self.values = config, validated(config)
        self.parent = named_run(config, unused=("input", "watch"))
        self.split = None if config.split is None else str(config.split)
        given: Any = OmegaConf.to_container(config[config.command], resolve=True)
        self.given = {name: value for name, value in given.items() if value is not None}
        self.options = settings_from(config.command, self.given, kind)
        self.output = self._output()

    def run(self, work: Callable[["Builder"], "Report"], show: Callable[["Report"], None]) -> None:
        """`work` is called on every process, and gives the main one the whole report."""

        def on_process(world: "World") -> None:
            report = work(Builder(self, world))
            if world.is_main:
                self.output.parent.mkdir(parents=True, exist_ok=True)
                write_text(self.output, report.json())
                show(report)
                log.info("The report is in %s", shown(self.output))
            if account := world.from_main(report.account):
                raise UserError(f"command={self.config.command} found faults.\n{account}")

        on_every_process(self.values, on_process)

    def _output(self) -> Path:
        if self.config.output is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}.json"
            return OUTPUTS / "reports" / f"{self.config.command}-{name}"
        path = safe_output(self.config, self.parent)
        if path.exists() and not path.is_file():
            raise UserError(f"output={self.config.output} is not a plain file. Give a file's name.")
        return path


class Builder:
    """Builds the configured experiment as often as asked. All processes call it together."""

    def __init__(self, job: CheckingJob, world: "World") -> None:
        from runner.jobs.checkpoint_choice import one_trained, run_behind
        from runner.jobs.rebuilding import rebuilt

        self.values, self.world, checkpoint = job.values, world, job.config.checkpoint
        self.trained = None
        if job.parent or checkpoint is not None:
            self.trained = world.from_main(lambda: one_trained(job.parent, checkpoint))
            log.info("Checking the weights of %s.", self.trained.label)
        folder = run_behind(job.parent, checkpoint or self.values["init"])
        self.first = rebuilt(self.values, folder, world)

    @cached_property
    def settings(self) -> "TrainerSettings":
        from runner.engine.settings import TrainerSettings

        trainer = self.first.graph["trainer"]
        if isinstance(trainer, TrainerSettings):
            return trainer
        raise UserError("The checks need runner.Trainer's settings. Leave trainer._target_ out.")

    def objects(self, **nodes: Any) -> "Rebuilt":
        """Not yet built, but for the dataset, which is read only once."""
        from runner.config.rebuilt import Rebuilt

        first = self.first
        objects = Rebuilt(self.values | nodes, first.graph.fitted, self.world, first.replaced)
        objects.graph.providers["dataset"] = partial(first.built, "dataset")
        return objects

    def build(self, objects: "Rebuilt | None" = None) -> "Experiment":
        from runner.config.objects import experiment_objects
        from runner.engine.assembly import Experiment

        objects = objects or self.objects()
        return Experiment(**experiment_objects(objects.graph), initialise=self.loader(objects))

    def untrained(self) -> "Experiment":
        return replace(self.build(), initialise=None)

    def rebuild(self) -> "Experiment":
        """As another program would: what was fitted comes from a file, and the model draws anew."""
        from runner.config.fitted import Fitted
        from runner.config.rebuilt import Rebuilt

        with tempfile.TemporaryDirectory(prefix="runner-check-") as home:
            self.first.graph.fitted.save(RunFolder(home))
            fitted = Fitted.of(RunFolder(home))
        objects = Rebuilt(dict(self.values), fitted, self.world, self.first.replaced)
        objects.built("dataset")
        objects.values["seed"] += 1
        objects.built("model")
        objects.values["seed"] -= 1
        return self.build(objects)

    def loader(self, objects: "Rebuilt") -> Callable[["Learner"], None]:
        """Gives a learner the checkpoint's weights, or else those of `init=`, if any."""
        from runner.jobs.starting_weights import initialise

        def load(learner: "Learner") -> None:
            if self.trained:
                objects.learner = learner
                objects.load(self.trained)
            elif self.values["init"] is not None:
                initialise(learner, Path(str(self.values["init"])), self.values["init_ignore"])

        return load
