"""One class for each token."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from runner.datasets.labels import IGNORED
from runner.errors import UserError, listed
from runner.tasks.classification import Classification


class Tagging(Classification):
    """Classification of each real token, by a model whose logits have the classes last.

    Tags that equal -100, as padded ones should, are not scored.
    """

    def __init__(
        self,
        dataset: Any = None,
        inputs: Sequence[str] | Mapping[str, str] | None = None,
        target: str = "tags",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(dataset, None, inputs, target, label_smoothing, ignore_index=IGNORED)
        self.target_mask = f"{target}_mask"

    def target(self, batch: Any) -> Tensor:
        tags = super().target(batch)
        real = batch.get(self.target_mask)
        return tags if real is None else tags.masked_fill(~real, IGNORED)

    def output(self, model: nn.Module, batch: Any) -> Tensor:
        inputs = {name: field for name, field in batch.items() if name != self.target_mask}
        return super().output(model, inputs).movedim(-1, 1)

    def predict(self, model: nn.Module, batch: Any) -> list[Any]:
        ids = self.output(model, batch).argmax(1)
        masks = [v for name, v in batch.items() if name.endswith("_mask") and v.shape == ids.shape]
        if not masks:
            raise UserError(
                f"None of the fields {listed(batch)} is a mask that shows the real tokens. "
                "Name the tokens' field in the dataset's `padding`."
            )
        return [self._named(row[real.bool()]) for row, real in zip(ids, masks[0], strict=True)]
