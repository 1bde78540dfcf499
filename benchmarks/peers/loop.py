"""A hand-written loop with MLflow."""

from pathlib import Path

import mlflow
import torch

from benchmarks.peers.bare import score
from benchmarks.peers.points import Points
from benchmarks.peers.work import Work
from benchmarks.terms import KEEP_BEST, POINT_EVERY


def run(work: Work) -> tuple[int, dict[str, float]]:
    points = Points(work.params)
    record = points.add if work.tuned else mlflow.log_metrics
    step, best, optimizer = 0, [], work.optimizer() if work.epochs else None
    Path("checkpoints").mkdir()
    for _ in range(work.epochs):
        work.model.train()
        for batch in work.loader("train"):
            optimizer.zero_grad()
            loss = work.loss(batch)
            loss.backward()
            optimizer.step()
            step += 1
            if step % POINT_EVERY == 0:
                record({"train/loss": loss.item()}, step)
        record(scores := score(work, "val"), step)
        points.send()
        path = Path(f"checkpoints/{step}.pt")
        torch.save({"model": work.model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        best = sorted([*best, (scores["val/loss"], path)])
        if len(best) > KEEP_BEST:
            best.pop()[1].unlink()
    if best:
        work.model.load_state_dict(torch.load(best[0][1])["model"])
    record(scores := score(work, work.final_split), step)
    points.close(checkpoints=bool(best))
    return step, scores
