"""The training loop."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import nn

from runner.batching.deal import Share
from runner.batching.sources import Sources
from runner.engine.duration import Duration, Progress
from runner.engine.evaluations import Evaluations
from runner.engine.keeper import Keeper
from runner.engine.learner import Learner
from runner.engine.nonfinite import Guard
from runner.engine.schedules import Outlook
from runner.engine.settings import TrainerSettings
from runner.engine.step import Callbacks, Step
from runner.engine.window import Window
from runner.errors import Interrupted
from runner.metrics.tally import Score
from runner.signals import StopRequest


@dataclass
class Training:
    settings: TrainerSettings
    learner: Learner
    sources: Sources
    update: Any
    guard: Guard
    schedule: Any
    outlook: Outlook
    evaluations: Evaluations
    callbacks: Callbacks
    keeper: Keeper
    record_every: Duration
    stop: StopRequest
    progress: Progress = field(default_factory=Progress)
    # Set while a step has had its update but not its evaluations: what it has measured so far.
    open_step: dict[str, Score] | None = None
    # Whether the state is one from which a resume would be exact.
    consistent: bool = True

    def __post_init__(self) -> None:
        self.window, self._skips_recorded = Window(self.learner.world), 0
        limit = self.settings.max_time
        self.max_seconds = None if limit is None else Duration.parse("max_time", limit).amount
        periods = [self.record_every, *self.callbacks.shared_periods]
        periods += [evaluator.period for evaluator in self.evaluations.evaluators.values()]
        # Only if processes act on the clock together must they spend an exchange to agree on it.
        self._on_clock = limit is not None or any(each.unit == "second" for each in periods)

    def steps(self) -> Iterator[Step]:
        """Train until a limit is reached, yielding each step."""
        progress, learner = self.progress, self.learner
        shares = learner.dealer.steps(
            self.sources["train"],
            progress.epoch,
            progress.position,
            self.settings.micro_batches,
            learner.coupled,
        )
        self._origin = perf_counter() - progress.seconds
        with closing(shares):
            if self.open_step is not None:
                yield self.close_step()
            self._resumed_at = perf_counter()
            while not self.over():
                self.train_on(next(shares))
                yield self.close_step()
        self._score_final_step()

    def over(self) -> bool:
        progress, limits = self.progress, self.settings
        return (
            progress.stopped
            or (limits.max_epochs is not None and progress.epoch >= limits.max_epochs)
            or (limits.max_steps is not None and progress.step >= limits.max_steps)
            or (self.max_seconds is not None and progress.seconds >= self.max_seconds)
        )

    def fraction_done(self) -> float | None:
        """Toward the nearest limit, if its distance is known."""
        progress, total = self.progress, self.outlook.total_steps
        fractions = [progress.step / total] if total else []
        if self.max_seconds:
            fractions.append(progress.seconds / self.max_seconds)
        if not total and self.settings.max_epochs and progress.epoch:
            fractions.append(progress.epoch / self.settings.max_epochs)
        return min(1.0, max(fractions)) if fractions else None

    def train_on(self, share: Share) -> None:
        progress, learner = self.progress, self.learner
        number = progress.step + 1
        learner.reseed(number, learner.world.rank)
        learner.tell_step(number)
        self.guard.begin(number)
        self.consistent = False
        try:
            self.window.add(self.update(share))
        except Exception:
            # Only buffers can be taken back, and only if the weights are still those of before.
            if (
                getattr(self.update, "weights_untouched", False)
                and self.keeper.carries_only_buffers()
            ):
                self.guard.roll_back()
                self.consistent = True
            raise
        if self.evaluations.average:
            self.evaluations.average.update()
        self._count(share)
        self.open_step = {}
        if self.record_every.due(progress) or self.over():
            self.guard.settle()
            self.open_step = self.window.close()
        self.consistent = True

    def _count(self, share: Share) -> None:
        """Move `progress` on."""
        progress = self.progress
        if share.last:
            self.learner.world.synchronize()
        now = perf_counter()
        clock = now - self._resumed_at, now - self._origin
        spent, progress.seconds = self.learner.world.agree(*clock) if self._on_clock else clock
        self._resumed_at = now
        progress.step_seconds = spent
        progress.train_seconds += spent
        progress.epoch_seconds = spent + (progress.epoch_seconds if share.position else 0)
        progress.step += 1
        progress.examples += len(share.indices)
        progress.epoch += share.last
        progress.position = 0 if share.last else share.position + 1

    def close_step(self) -> Step:
        """Evaluate if due, call back, schedule, record, and save if due: in this order."""
        progress, final = self.progress, self.over()
        scheduled = self.evaluations.due(progress)
        step = Step(progress, self.open_step or {}, scheduled, {}, final, self)
        evaluated = self.evaluations.unscored(progress.step) if final else scheduled
        if evaluated:
            self.guard.settle()
            step.metrics |= self.evaluations.score(evaluated, progress.step, scheduled)
            step.evaluated = self.evaluations.seconds
            self._resumed_at = perf_counter()
        self.consistent, self.open_step = False, None
        if self.guard.skipped > self._skips_recorded:
            step.metrics["skipped_steps"] = self._skips_recorded = self.guard.skipped
        self.callbacks(step)
        self.schedule.advance(progress, step.of_scheduled())
        decisions = progress.stopped, self.stop.number, self.keeper.due(progress)
        stopped, signal_number, save = self.learner.world.agree(*decisions)
        progress.stopped = bool(stopped)
        self.keeper.record(progress.step, step.metrics)
        if evaluated or save:
            self.keeper.save(self, step.metrics)
            self._resumed_at = perf_counter()
        self.consistent = True
        if signal_number:
            raise Interrupted(int(signal_number))
        return step

    def _score_final_step(self) -> None:
        """For an end that was not known when its step closed, as when a callback asked for it."""
        self.keeper.record(self.progress.step, self.window.close())
        unscored = self.evaluations.unscored(self.progress.step)
        scores = self.evaluations.score(unscored, self.progress.step, scheduled=())
        self.keeper.record(self.progress.step, scores)
        if unscored or self.keeper.saved_step != self.progress.step:
            self.keeper.save(self, scores)

    def parts(self) -> dict[str, Any]:
        """The objects whose state is the same on every process."""
        parts = {"update": self.update, "schedule": self.schedule, "window": self.window}
        parts |= {"evaluations": self.evaluations, "average": self.evaluations.average}
        parts["task"] = None if isinstance(self.learner.task, nn.Module) else self.learner.task
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def state_dict(self) -> dict[str, Any]:
        fresh = self.open_step and {k: v for k, v in self.open_step.items() if type(v) is float}
        return {name: part.state_dict() for name, part in self.parts().items()} | {
            "progress": dataclasses.asdict(self.progress),
            "open_step": fresh,
            "skipped": self.guard.skipped,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self.parts().items():
            part.load_state_dict(state[name])
        self.progress, self.open_step = Progress(**state["progress"]), state["open_step"]
        self.guard.skipped = self._skips_recorded = state["skipped"]
        self.learner.tell_step(self.progress.step)
