"""Splits, and their batches both ways: through a DataLoader, or gathered whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.generated import WholeRows

Batch = dict[str, Tensor]
PAD = -1


class Pixels(WholeRows):
    """Images kept as bytes and scaled a batch at a time."""

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        batch = super().__getitems__(indices)
        return batch | {"inputs": batch["inputs"].float().mul_(1 / 255)}


class Texts:
    """Fields of token ids, or of one number an example. Each batch is padded to its longest."""

    def __init__(self, **fields: list[Any]) -> None:
        self.fields = {name: list(map(torch.tensor, rows)) for name, rows in fields.items()}
        self.lengths = np.max([[row.numel() for row in rows] for rows in self.fields.values()], 0)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Batch:
        return {name: rows[index] for name, rows in self.fields.items()}

    @staticmethod
    def collate(examples: list[Batch]) -> Batch:
        columns = {name: [example[name] for example in examples] for name in examples[0]}
        return {
            name: pad_sequence(rows, True, PAD) if rows[0].ndim else torch.stack(rows)
            for name, rows in columns.items()
        }


class WholeBatches:
    """One gather a batch. Texts of like length go together, in shuffled batches for training."""

    def __init__(self, dataset: Any, batch_size: int, shuffle: bool) -> None:
        self.dataset, self.batch_size, self.shuffle = dataset, batch_size, shuffle

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        split, arrange = self.dataset, torch.randperm if self.shuffle else torch.arange
        order = arrange(len(split))
        if not isinstance(split, Texts):
            return map(split.__getitems__, order.split(self.batch_size))
        order = order[np.argsort(-split.lengths[order.numpy()], kind="stable")]
        batches = order.split(self.batch_size)
        shuffled = (batches[place].tolist() for place in arrange(len(batches)))
        return (split.collate([split[index] for index in batch]) for batch in shuffled)
