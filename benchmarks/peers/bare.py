"""A loop that trains, validates and tests, and records nothing: no MLflow and no checkpoints."""

import torch

from benchmarks.peers.work import Work, means, named


@torch.inference_mode()
def score(work: Work, split: str) -> dict[str, float]:
    work.model.eval()
    return named(split, means(sum(map(work.sums, work.loader(split)))))


def run(work: Work) -> tuple[int, dict[str, float]]:
    step, optimizer = 0, work.optimizer() if work.epochs else None
    for _ in range(work.epochs):
        work.model.train()
        for batch in work.loader("train"):
            optimizer.zero_grad()
            work.loss(batch).backward()
            optimizer.step()
            step += 1
        score(work, "val")
    return step, score(work, work.final_split)
