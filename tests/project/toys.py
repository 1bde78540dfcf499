"""A user's own data, models and tasks, written as the manual shows, with faults to switch on."""

import os
import random
import signal
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import runner
from runner import Mean


class Sentences:
    padding = {"tokens": 0, "tags": -100}  # noqa: RUF012
    num_tokens, num_tags = 20, 4

    def __init__(self, count, seed, noise=0.0):
        draw = random.Random(seed)
        self.rows = [
            [draw.randrange(1, 20) for _ in range(draw.randint(1, 12))] for _ in range(count)
        ]
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        tokens = self.rows[index]
        tags = [token % 4 for token in tokens]
        if self.noise:  # Augmentation that draws from each of the three global generators.
            chances = (torch.rand(len(tokens)).numpy() + np.random.rand(len(tokens))) / 2
            tokens = [
                random.randrange(1, 20) if c < self.noise else t
                for t, c in zip(tokens, chances, strict=True)
            ]
        return {"tokens": tokens, "tags": tags, "index": index}


class Stream:
    """The same examples as an iterable, which may shard itself by rank."""

    padding = Sentences.padding
    num_tokens, num_tags = Sentences.num_tokens, Sentences.num_tags

    def __init__(self, sentences, shards):
        self.sentences, self.shards = sentences, shards

    def __iter__(self):
        sharded = self.shards and torch.distributed.is_initialized()
        rank, size = (
            (torch.distributed.get_rank(), torch.distributed.get_world_size())
            if sharded
            else (0, 1)
        )
        return (self.sentences[index] for index in range(rank, len(self.sentences), size))


def load(train=50, val=23, test=11, noise=0.0, stream=False, shards=False, seed=0):
    sizes = {"train": train, "val": val, "test": test}
    splits = {
        name: Sentences(size, seed + number, noise if name == "train" else 0.0)
        for number, (name, size) in enumerate(sizes.items())
        if size is not None
    }
    return {name: Stream(split, shards) for name, split in splits.items()} if stream else splits


class Tagger(nn.Module):
    def __init__(self, tokens, tags, width=8, dropout=0.0, batch_norm=False):
        super().__init__()
        self.embed = nn.Embedding(tokens, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.norm = nn.BatchNorm1d(width) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, tags)
        self.unused = nn.Linear(2, 2)

    def encode(self, tokens, mask):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + self.dropout(block(hidden).tanh())
        return torch.zeros_like(hidden).masked_scatter(mask[..., None], self.norm(hidden[mask]))

    def forward(self, tokens, mask):
        return self.head(self.encode(tokens, mask))


class Tagging:
    """FAULT=what:step[:rank] in the environment strikes in a step; `eval-what` in its evaluation.

    `what` is raise, nan, hang, or a signal's name. SEEN names a file for the examples of each call.
    """

    step = 0

    def __init__(self, pause=0.0):
        self.pause = pause

    def __call__(self, model, batch):
        time.sleep(self.pause + float(os.environ.get("PAUSE", 0)))
        logits, mask = model(batch["tokens"], batch["tokens_mask"]), batch["tags_mask"]
        total = F.cross_entropy(logits.transpose(1, 2).float(), batch["tags"], reduction="sum")
        if "SEEN" in os.environ:
            mode = "train" if model.training else "eval"
            with open(os.environ["SEEN"], "a") as file:  # noqa: PTH123
                file.write(f"{mode} {self.step} {batch['index'].tolist()}\n")
        return {
            "loss": Mean(total * self.strike(model.training), mask.sum()),
            "accuracy": Mean((logits.argmax(-1) == batch["tags"]).sum(), mask.sum()),
        }

    def strike(self, training):
        what, step, rank, *_ = [*os.environ.get("FAULT", ":-1").split(":"), "0"]
        mine = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        if (self.step, mine, training) != (int(step), int(rank), not what.startswith("eval-")):
            return 1.0
        what = what.removeprefix("eval-")
        if what == "raise":
            raise RuntimeError("a fault in the task")
        if what == "hang":
            open("hanging", "w").close()  # noqa: PTH123
            time.sleep(600)
        if what != "nan":
            os.kill(os.getpid(), signal.Signals[what])
        return float("nan") if what == "nan" else 1.0

    def predict(self, model, batch):
        tags = model(batch["tokens"], batch["tokens_mask"]).argmax(-1)
        return [row[mask].tolist() for row, mask in zip(tags, batch["tokens_mask"], strict=True)]


class TwoTerms(nn.Module):
    """One term a token and one a long sentence, with a learned temperature."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, model, batch):
        mask = batch["tokens_mask"]
        hidden = model.encode(batch["tokens"], mask)
        logits = model.head(hidden) / self.temperature
        total = F.cross_entropy(logits.transpose(1, 2), batch["tags"], reduction="sum")
        long = mask.sum(1) > 6
        size = hidden[long, 0].square().sum()
        return {"loss": {"tags": Mean(total, mask.sum()), "size": 0.05 * Mean(size, long.sum())}}


class Contrastive:
    whole_batch = True

    def __call__(self, model, batch):
        mask = batch["tokens_mask"]
        hidden = model.encode(batch["tokens"], mask)
        means, firsts = (
            runner.gather(hidden.sum(1) / mask.sum(1, True)),
            runner.gather(hidden[:, 0]),
        )
        total = F.cross_entropy(means @ firsts.T / 4, torch.arange(len(means)), reduction="sum")
        return {"loss": Mean(total, len(means))}
