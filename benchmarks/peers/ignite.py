"""PyTorch-Ignite."""

from typing import Any

import mlflow
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, ProgressBar, global_step_from_engine

from benchmarks.peers.points import Points
from benchmarks.peers.work import Work, means, named
from benchmarks.terms import KEEP_BEST, POINT_EVERY


def run(work: Work) -> tuple[int, dict[str, float]]:
    model, optimizer = work.model, work.optimizer() if work.epochs else None
    points, sums = Points(work.params), []
    record = points.add if work.tuned else mlflow.log_metrics  # What its MLflowLogger calls.

    def train_step(_: Engine, batch: Any) -> Any:
        optimizer.zero_grad()
        loss = work.loss(batch)
        loss.backward()
        optimizer.step()
        return loss.detach() if work.tuned else loss.item()

    @torch.inference_mode()
    def score_step(_: Engine, batch: Any) -> None:
        sums.append(work.sums(batch))

    trainer, evaluator = Engine(train_step), Engine(score_step)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: model.train())
    if not work.tuned:
        ProgressBar().attach(trainer, output_transform=lambda loss: {"loss": loss})
    checkpoint = Checkpoint(
        {"model": model, "optimizer": optimizer} if optimizer else {"model": model},
        "checkpoints",
        n_saved=KEEP_BEST,
        score_function=lambda engine: -engine.state.metrics["val/loss"],
        global_step_transform=global_step_from_engine(trainer),
    )

    def score(split: str) -> dict[str, float]:
        model.eval()
        sums.clear()
        evaluator.run(work.loader(split))
        evaluator.state.metrics = named(split, means(sum(sums)))
        record(evaluator.state.metrics, trainer.state.iteration)
        return evaluator.state.metrics

    @trainer.on(Events.ITERATION_COMPLETED(every=POINT_EVERY))
    def point() -> None:
        record({"train/loss": trainer.state.output}, trainer.state.iteration)

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate() -> None:
        score("val")
        checkpoint(evaluator)
        points.send()

    if work.epochs:
        trainer.run(work.loader("train"), max_epochs=work.epochs)
        Checkpoint.load_objects({"model": model}, checkpoint.last_checkpoint)  # The best.
    scores = score(work.final_split)
    points.close(checkpoints=bool(work.epochs))
    return trainer.state.iteration, scores
