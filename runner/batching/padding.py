"""Stacking examples into a batch, padding each ragged field to the batch's own longest."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.errors import UserError, listed

Shape = tuple[int, ...]
ARRAYS = (Tensor, np.ndarray)


def by_dotted_name(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        flat |= by_dotted_name(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def field_of(example: Any, name: str) -> Any:
    """The field with this dotted name, or None."""
    if isinstance(example, Mapping) and name in example:
        return example[name]
    for key in name.split("."):
        if isinstance(example, Mapping):
            example = example.get(key)
        elif isinstance(example, tuple) and key.isdigit() and int(key) < len(example):
            example = example[int(key)]
        else:
            return None
    return example


class Collator:
    """Turns a list of examples into one batch.

    `padding` gives each ragged field's pad value. `sample` holds examples that show which axes of
    a field vary: its mask covers the axes up to the last such one, the same in every batch.
    """

    def __init__(
        self,
        padding: Mapping[Any, Any] | None = None,
        sample: Sequence[Any] = (),
        pad_to: int | Mapping[str, int | Sequence[int]] | None = None,
        pad_multiple: int = 1,
    ) -> None:
        self.padding = by_dotted_name(padding or {})
        self.pad_multiple = pad_multiple
        if isinstance(pad_to, Mapping):
            self.pad_to = by_dotted_name(pad_to)
        else:
            self.pad_to = dict.fromkeys(self.padding, pad_to) if pad_to else {}
        if unknown := self.pad_to.keys() - self.padding.keys():
            raise UserError(f"batching.pad_to names {listed(unknown)}, which has no pad value.")
        self._forms: dict[str, tuple[int, int, torch.dtype]] = {}
        for name in self.padding:
            values = [value for e in sample if (value := field_of(e, name)) is not None]
            if values:
                self._forms[name] = self._form(name, values)

    def __call__(self, examples: Sequence[Any]) -> Any:
        return self._collate(examples, "")

    def length(self, example: Any) -> int:
        """The length of the example's longest padded field."""
        fields = (field_of(example, name) for name in self.padding)
        return max((len(field) for field in fields if field is not None), default=0)

    def _collate(self, values: Sequence[Any], name: str) -> Any:
        first, prefix = values[0], f"{name}." if name else ""
        if name in self.padding:
            return self._pad(values, name)[0]
        if isinstance(first, Mapping):
            return self._collate_fields(values, prefix)
        if isinstance(first, tuple) or (isinstance(first, list) and not name):
            if any(len(value) != len(first) for value in values):
                raise _ragged(name)
            fields = [self._collate(v, f"{prefix}{i}") for i, v in enumerate(zip(*values))]  # noqa: B905
            return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
        return _stack(values, name)

    def _collate_fields(self, values: Sequence[Mapping[Any, Any]], prefix: str) -> dict[Any, Any]:
        keys, batch = values[0].keys(), {}
        for value in values:
            if value.keys() != keys:
                odd = listed(f"{prefix}{key}" for key in value.keys() ^ keys)
                raise UserError(f"Only some examples have the field {odd}. Give it to all of them.")
        for key in keys:
            name, column = f"{prefix}{key}", [value[key] for value in values]
            if name not in self.padding:
                batch[key] = self._collate(column, name)
                continue
            batch[key], mask = self._pad(column, name)
            if f"{key}_mask" not in keys:
                batch[f"{key}_mask"] = mask
        return batch

    def _form(self, name: str, values: Sequence[Any]) -> tuple[int, int, torch.dtype]:
        """The field's number of axes, how many of them its mask covers, and its type."""
        leaves = [leaf for value in values for leaf in _leaves(value, ())]
        axes = max((len(index) + np.ndim(leaf) for index, leaf in leaves), default=1)
        filled = [leaf for _, leaf in leaves if len(leaf)] or [[self.padding[name]]]
        if not all(_is_numeric(leaf) for leaf in filled):
            raise UserError(f"The field {name!r} has a pad value but does not hold numbers.")
        dtype = _tensor(filled[0]).dtype
        if not isinstance(filled[0], ARRAYS):
            dtype = _tensor([item for leaf in filled for item in leaf]).dtype
            if not dtype.is_floating_point:
                return axes, axes, dtype
        sizes = {(len(i) + axis, n) for i, leaf in leaves for axis, n in enumerate(np.shape(leaf))}
        varying = [axis for axis in range(axes) if sum(a == axis for a, _ in sizes) > 1]
        return axes, max(varying, default=0) + 1, dtype

    def _pad(self, values: Sequence[Any], name: str) -> tuple[Tensor, Tensor]:
        if name not in self._forms:
            self._forms[name] = self._form(name, values)
        axes, masked_axes, dtype = self._forms[name]
        leaves = [leaf for row, value in enumerate(values) for leaf in _leaves(value, (row,))]
        leaves = [(index, leaf) for index, leaf in leaves if len(leaf)]
        shape = self._shape(name, len(values), leaves)
        padded = torch.full(shape, self.padding[name], dtype=dtype)
        if all(isinstance(leaf, list | tuple) for _, leaf in leaves):
            # Lists, as of token ids: one conversion and one write for the whole batch.
            lengths = np.zeros(shape[:-1], dtype=np.int64)
            for index, leaf in leaves:
                lengths[index] = len(leaf)
            real = torch.from_numpy(np.arange(shape[-1]) < lengths[..., None])
            items = _tensor([item for _, leaf in leaves for item in leaf])
            padded.masked_scatter_(real, _exactly(items, dtype, name))
        else:
            real = torch.zeros(shape, dtype=torch.bool)
            for index, leaf in leaves:
                region: Any = (*index, *map(slice, np.shape(leaf)))
                padded[region], real[region] = _exactly(_tensor(leaf), dtype, name), True
        if masked_axes == axes:
            return padded, real
        whole = real.flatten(masked_axes + 1)
        mask = whole.any(-1)
        # A later axis varies after all, and a mask without it would pass padding off as real.
        return padded, mask if torch.equal(mask, whole.all(-1)) else real

    def _shape(self, name: str, rows: int, leaves: list[tuple[Shape, Any]]) -> Shape:
        axes, masked_axes, _ = self._forms[name]
        extents = [
            (
                *(i + 1 for i in index[1:]),
                *(leaf.shape if isinstance(leaf, ARRAYS) else [len(leaf)]),
            )
            for index, leaf in leaves
        ]
        if any(len(extent) != axes for extent in extents):
            raise UserError(f"The field {name!r} does not have {axes} axes in every example.")
        sizes = [max(column) for column in zip(*extents, strict=True)] or [1] * axes
        fixed = np.atleast_1d(self.pad_to.get(name, [])).tolist()
        for axis, size in enumerate(sizes):
            if axis < len(fixed) and size > fixed[axis]:
                raise UserError(
                    f"An example's {name!r} has length {size}, over batching.pad_to={fixed[axis]}. "
                    "Raise it, or shorten such examples in the dataset."
                )
            if axis < len(fixed):
                sizes[axis] = fixed[axis]
            elif axis < masked_axes:
                sizes[axis] += -size % self.pad_multiple
        return (rows, *sizes)


def _leaves(value: Any, index: Shape) -> list[tuple[Shape, Any]]:
    """The arrays and flat lists inside nested lists, each with its position."""
    if isinstance(value, ARRAYS) and value.ndim:
        return [(index, value)]
    if not isinstance(value, list | tuple):
        raise UserError(f"A field with a pad value holds a {type(value).__name__}, not a sequence.")
    if value and (isinstance(value[0], list | tuple) or getattr(value[0], "ndim", 0) > 0):
        return [leaf for i, item in enumerate(value) for leaf in _leaves(item, (*index, i))]
    return [(index, value)]


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | Number)


def _tensor(value: Any) -> Tensor:
    """Arrays keep their type. Python's floats take torch's default one."""
    if isinstance(value, Tensor):
        return value
    tensor = torch.from_numpy(np.array(value))
    while isinstance(value, list | tuple) and value:
        value = value[0]
    python_floats = tensor.dtype == torch.float64 and not isinstance(value, (*ARRAYS, np.generic))
    return tensor.to(torch.get_default_dtype()) if python_floats else tensor


def _exactly(items: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if items.is_floating_point() and not dtype.is_floating_point and items.numel():
        raise UserError(f"The field {name!r} holds integers in some examples and floats in others.")
    return items.to(dtype)


def _stack(values: Sequence[Any], name: str) -> Any:
    if isinstance(values[0], Tensor):
        if any(getattr(value, "shape", None) != values[0].shape for value in values):
            raise _ragged(name)
        return torch.stack(list(values))
    if not any(_is_numeric(value) for value in values):
        return list(values)
    try:
        return _tensor(values)
    except ValueError:
        raise _ragged(name) from None
    except TypeError:
        raise UserError(
            f"The field {name!r} holds numbers in some examples and None or text in others."
        ) from None


def _ragged(name: str) -> UserError:
    return UserError(
        f"The field {name!r} differs in size between examples and has no pad value. Give the "
        f'dataset `padding = {{"{name}": 0}}`, or run with +batching.padding.{name}=0.'
    )
