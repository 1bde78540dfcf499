"""A metric and a callback of your own. In this folder: python -m runner experiment=extended"""

from dataclasses import dataclass

from torch.nn.functional import cross_entropy

from runner import Mean


@dataclass
class Worst:
    """The largest value seen. A metric needs only `+` and `compute`."""

    value: float
    mode = "min"  # Lower is better, so that it can rank checkpoints.

    def __add__(self, other):
        return Worst(max(self.value, other.value))

    def compute(self):
        return self.value


def task(model, batch):
    losses = cross_entropy(model(batch["image"]), batch["label"], reduction="none")
    return {"loss": Mean(losses.sum(), len(losses)), "worst": Worst(losses.max().item())}


class Drift:
    """Records how far the weights have moved since it last looked."""

    every_process = False  # It only observes, so the main process will do.

    def __init__(self, every):
        self.every, self.before = every, None

    def __call__(self, step):
        now = [parameter.detach().cpu().clone() for parameter in step.model.parameters()]
        before, self.before = self.before, now
        if before is None:
            return None
        return {
            "drift": sum((a - b).square().sum() for a, b in zip(now, before, strict=True)) ** 0.5
        }

    def state_dict(self):
        return {"before": self.before}

    def load_state_dict(self, state):
        self.before = state["before"]
