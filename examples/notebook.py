"""The engine from Python, with no Hydra: train, extend the run, and evaluate."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

import runner

torch.manual_seed(0)
inputs = torch.randn(1200, 2)
labels = (inputs.prod(1) > 0).long()
dataset = {
    "train": TensorDataset(inputs[:1000], labels[:1000]),
    "val": TensorDataset(inputs[1000:], labels[1000:]),
}
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))


def task(model, batch):
    logits, labels = model(batch[0]), batch[1]
    total = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return {
        "loss": runner.Mean(total, len(labels)),
        "accuracy": runner.Mean((logits.argmax(1) == labels).sum(), len(labels)),
    }


for epochs in (2, 10):  # The second call continues from the first one's last checkpoint.
    result = runner.Trainer(max_epochs=epochs).fit(
        run="outputs/notebook",
        model=model,
        task=task,
        dataset=dataset,
        optimizer=partial(runner.AdamW, lr=0.01),
    )
    print(result["step"], result["metrics"]["val/accuracy"])

print(runner.Evaluator().evaluate(model, task, dataset["val"]))
