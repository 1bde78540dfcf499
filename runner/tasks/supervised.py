"""Finding a model's inputs and the target in a batch of any common form."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from runner.errors import UserError, listed, suggest

TARGET_NAMES = ("label", "labels", "target", "targets", "y")
MASK_PARAMETERS = ("mask", "attention_mask")

Call = tuple[list[Any], dict[str, Any]]  # The fields passed by position, and those by name.


class Supervised:
    """The base of tasks that hold a model's one output against a target.

    A tuple is the inputs and then the target. In a dict, the target is the field `target`, by
    default the first of TARGET_NAMES. The inputs are the fields `inputs`: a list passes them by
    position, and a mapping from parameter to field by name. By default they are matched to the
    names in the model's `forward`, or else passed in their order.
    """

    def __init__(
        self, inputs: Sequence[str] | Mapping[str, str] | None = None, target: str | None = None
    ) -> None:
        self.inputs = [inputs] if isinstance(inputs, str) else inputs
        self.target_names = TARGET_NAMES if target is None else (target,)
        self._calls: dict[Any, Call] = {}

    def target(self, batch: Any) -> Tensor:
        if isinstance(batch, tuple | list) and len(batch) > 1:
            found = batch[-1]
        elif (name := self._target_name(batch)) is not None:
            found = batch[name]
        else:
            fields = f"the fields {listed(batch)}" if isinstance(batch, Mapping) else "one value"
            raise UserError(
                f"Examples have {fields}, and no target named {listed(self.target_names)}. "
                "Name it with task.target=FIELD, or give examples as (input, target)."
            )
        if not isinstance(found, Tensor):
            raise UserError(f"Targets must be numbers, such as class ids. Got {listed(found, 3)}.")
        return found

    def output(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            batch = (batch,)
        form = (type(model), len(batch) if isinstance(batch, tuple | list) else tuple(batch))
        if form not in self._calls:
            self._calls[form] = self._call(model, batch)
        by_position, by_name = self._calls[form]
        output = model(
            *[batch[field] for field in by_position],
            **{parameter: batch[field] for parameter, field in by_name.items()},
        )
        if isinstance(output, Tensor):
            return output
        logits = (
            output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
        )
        if not isinstance(logits, Tensor):
            raise UserError(
                f"The model returned a {type(output).__name__}. This task needs a tensor, or an "
                "object with `logits`. Return one of those, or write a task of your own."
            )
        return logits

    def _target_name(self, batch: Any) -> str | None:
        if isinstance(batch, Mapping):
            for name in self.target_names:
                if name in batch:
                    return name
        return None

    def _call(self, model: nn.Module, batch: Any) -> Call:
        signature = inspect.signature(model.forward)
        if isinstance(batch, tuple | list):
            inputs = list(range(max(len(batch) - 1, 1)))
            unlabelled = not _accepts(signature, (inputs, {}))
            call: Call = (list(range(len(batch))) if unlabelled else inputs, {})
            if not _accepts(signature, call):
                raise UserError(
                    f"Examples are tuples of {len(batch)}, the inputs and then the target, which "
                    f"do not fit the model's forward{signature}."
                )
            return call
        if self.inputs is not None:
            by_name = dict(self.inputs) if isinstance(self.inputs, Mapping) else {}
            for field in by_name.values() or self.inputs:
                if field not in batch:
                    raise UserError(f"task.inputs: there is no {field!r}. {suggest(field, batch)}")
            return [] if by_name else list(self.inputs), by_name
        fields = [name for name in batch if name != self._target_name(batch)]
        tensors = [name for name in fields if isinstance(batch[name], Tensor)]
        for call in (([], _matched(signature, fields, tensors)), (tensors, {})):
            if any(call) and _accepts(signature, call):
                return call
        raise UserError(
            f"Cannot tell how the fields {listed(fields)} fit the model's forward{signature}. "
            "List the inputs in order, as in task.inputs=[first,second]."
        )


def at_least_float32(outputs: Tensor) -> Tensor:
    """Under autocast, a loss summed in 16 bits would round or overflow."""
    return outputs if outputs.element_size() >= 4 else outputs.float()


def _matched(signature: inspect.Signature, fields: list[str], tensors: list[str]) -> dict[str, str]:
    """The field for each parameter of the same name."""
    parameters = signature.parameters
    matched = {name: name for name in fields if name in parameters}
    masks = [f"{name}_mask" for name in fields if f"{name}_mask" in fields]
    # Left out, the mask of a padded input would make scores depend on the batch.
    spare = [f"{name}_mask" for name in matched if f"{name}_mask" in set(masks) - set(matched)]
    for parameter in MASK_PARAMETERS:
        if spare and parameter in parameters:
            matched.setdefault(parameter, spare[0])
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and (matched or len(tensors) > 1):
        matched |= {name: name for name in tensors if name not in masks}
    return matched


def _accepts(signature: inspect.Signature, call: Call) -> bool:
    try:
        signature.bind(*call[0], **call[1])
    except TypeError:
        return False
    return True
