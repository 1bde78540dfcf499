"""A dataset, a model and a task. Replace each with your own; conf/ says how to build them."""

import random

import torch.nn.functional as F
from torch import nn

from runner import Mean


class Sentences:
    """Random numbers, each tagged with whether it is larger than the one before."""

    padding = {"tokens": 0, "tags": -100}  # noqa: RUF012 - the ragged fields and their pad values
    num_tokens, num_tags = 10, 2

    def __init__(self, count, seed):
        draw = random.Random(seed)
        self.rows = [draw.choices(range(1, 10), k=draw.randint(2, 12)) for _ in range(count)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        tokens = self.rows[index]
        tags = [int(now > before) for now, before in zip(tokens, [0, *tokens], strict=False)]
        return {"tokens": tokens, "tags": tags}


def load(size):
    return {"train": Sentences(size, 0), "val": Sentences(200, 1), "test": Sentences(200, 2)}


class Tagger(nn.Module):
    def __init__(self, tokens, tags, width):
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.mix = nn.Conv1d(width, width, 3, padding=1)
        self.head = nn.Linear(width, tags)

    def forward(self, tokens, mask):
        # Without the mask, padding would leak into its neighbours. command=check catches that.
        hidden = self.embed(tokens) * mask[..., None]
        return self.head(self.mix(hidden.mT).mT.relu())


class Tagging:
    def __call__(self, model, batch):
        """Each metric is a sum and what it counts, so that batches and processes pool exactly."""
        logits, count = model(batch["tokens"], batch["tokens_mask"]), batch["tags_mask"].sum()
        total = F.cross_entropy(logits.mT, batch["tags"], reduction="sum")
        right = (logits.argmax(-1) == batch["tags"]).sum()
        return {"loss": Mean(total, count), "accuracy": Mean(right, count)}

    def predict(self, model, batch):
        """For command=predict: one result an example, without its padding."""
        tags = model(batch["tokens"], batch["tokens_mask"]).argmax(-1)
        return [row[mask].tolist() for row, mask in zip(tags, batch["tokens_mask"], strict=True)]
