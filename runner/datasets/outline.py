"""What a run keeps of a user's own dataset, so that it can predict once the data is gone."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from runner.batching.padding import by_dotted_name
from runner.batching.source import declared
from runner.datasets.labels import label_names_of
from runner.errors import UserError, listed

Outline = dict[str, Any]
Form = dict[str, Any] | None  # None takes a value as it comes.

ATTRIBUTES = ("label_names", "target_scaling", "kind")  # All that the shipped tasks ask a dataset.
BATCHING_SPLITS = ("val", "test", "train")  # The training split's `collate` may augment.


def batching_split(dataset: Any) -> Any:
    """The split whose padding and `collate` new examples get."""
    names = [*(name for name in BATCHING_SPLITS if name in dataset.keys()), *dataset.keys()]  # noqa: SIM118
    return next(split for name in names if (split := dataset[name]) is not None)


def outline_of(dataset: Any) -> Outline:
    """The fields and types of its examples, and no example's values."""
    split = batching_split(dataset)
    attributes = {name: getattr(dataset, name) for name in ATTRIBUTES if hasattr(dataset, name)}
    indexed = hasattr(split, "__getitem__") and not isinstance(
        split, torch.utils.data.IterableDataset
    )
    example = split[0] if indexed and hasattr(split, "__len__") else None
    return {
        "offers": [name for name in ("read", "encode") if hasattr(dataset, name)],
        "collates": bool(declared(split, "collate")),
        "padding": by_dotted_name(declared(split, "padding") or {}),
        "form": _form_of(tuple(example) if isinstance(example, list) else example),
        "attributes": attributes | {"label_names": label_names_of(dataset)},
    }


class Deferred(Mapping[str, Any]):
    """Stands in for a dataset, and builds it only when asked for more than its outline holds."""

    def __init__(self, outline: Outline, build: Callable[[], Any]) -> None:
        vars(self).update(outline["attributes"], _build=build)

    def __getattr__(self, name: str) -> Any:
        if name in ATTRIBUTES or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._build(), name)

    def __getitem__(self, name: str) -> Any:
        return self._build()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._build())

    def __len__(self) -> int:
        return len(self._build())


def as_examples(records: Iterable[tuple[int, Any]], outline: Outline, source: str) -> Iterator[Any]:
    """Numbered records, checked against the dataset's examples and given their types."""
    form, fields = outline["form"], None
    for number, record in records:
        try:
            example = _conformed(_as_inputs(record, form), form, "", outline)
            own = set(example) if isinstance(example, dict) else None
            if own is not None and fields is not None and own != fields:
                raise UserError(
                    f"it differs from the first in having {listed(own ^ fields)} or not"
                )
        except UserError as error:
            raise UserError(
                f"{source} {number}: {error}. Write each example as the dataset's own are, with or "
                "without labels, or give the dataset methods read(path) and encode(records)."
            ) from None
        fields = own
        yield example


def _as_inputs(record: Any, form: Form) -> Any:
    """Where examples are tuples, their first item may stand alone."""
    if not (form and "items" in form):
        return record
    if not isinstance(record, list | tuple):
        return [record]
    first, depth, leaf = form["items"][0], 0, record
    while isinstance(leaf, list | tuple) and leaf:
        depth, leaf = depth + 1, leaf[0]
    return [record] if first and depth + np.ndim(leaf) == first.get("axes") else record


def _form_of(value: Any) -> Form:
    if isinstance(value, Mapping):
        return {"fields": {name: _form_of(field) for name, field in value.items()}}
    if isinstance(value, str):
        return {"text": True}
    if isinstance(value, tuple):
        return {"items": [_form_of(item) for item in value]}
    shape: list[int] = []
    leaf = value
    while isinstance(leaf, list) and leaf:
        shape, leaf = [*shape, len(leaf)], leaf[0]
    if isinstance(value, torch.Tensor):
        holder, kind, shape = "tensor", str(value.dtype).removeprefix("torch."), list(value.shape)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        holder, kind, shape = "array", value.dtype.name, list(value.shape)
    elif type(leaf) in (bool, int, float):
        fractional = any(isinstance(each, float) for each in _numbers(value))
        holder, kind = "list", "float" if fractional else type(leaf).__name__
    else:
        return None
    return {"holder": holder, "type": kind, "shape": shape, "axes": len(shape)}


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item)
    else:
        yield value


def _conformed(value: Any, form: Form, name: str, outline: Outline) -> Any:
    prefix, what = (f"{name}.", repr(name)) if name else ("", "it")
    if form is None:
        return value
    if "fields" in form:
        fields = form["fields"]
        if not (isinstance(value, Mapping) and fields.keys() & value.keys()):
            raise UserError(f"{what} is not an object with some of the fields {listed(fields)}")
        given = (key for key in fields if key in value)
        return {
            key: _conformed(value[key], fields[key], f"{prefix}{key}", outline) for key in given
        }
    value = value.tolist() if hasattr(value, "tolist") else value
    if "text" in form:
        if not isinstance(value, str):
            raise UserError(f"{what} holds {value!r:.40}, not a text")
        return value
    if "items" in form:
        if not (isinstance(value, list | tuple) and 0 < len(value) <= len(form["items"])):
            raise UserError(f"{what} is not a list of up to {len(form['items'])} items")
        pairs = enumerate(zip(value, form["items"], strict=False))
        return tuple(_conformed(v, each, f"{prefix}{n}", outline) for n, (v, each) in pairs)
    return _numeric(value, form, what, ragged=outline["collates"] or name in outline["padding"])


def _numeric(value: Any, form: dict[str, Any], what: str, ragged: bool) -> Any:
    kind = form["type"]
    # One example cannot show that a list of whole numbers never holds a fraction.
    whole = "float" not in kind and form["holder"] != "list"
    for number in _numbers(value):
        finite = isinstance(number, int) or (isinstance(number, Real) and math.isfinite(number))
        if not finite or (whole and number % 1):
            raise UserError(f"{what} holds {number!r:.40}, not a {'whole ' * whole}number")
    try:
        shape = None if ragged and form["holder"] == "list" else list(np.shape(value))
        if shape is not None and (len(shape) != form["axes"] if ragged else shape != form["shape"]):
            raise UserError(f"{what} has the shape {shape}, not {form['shape']}")
        if form["holder"] == "tensor":
            return torch.tensor(value, dtype=getattr(torch, kind))
        return np.array(value, kind)[()] if form["holder"] == "array" else _listed(value, kind)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise UserError(f"{what} is not an array of {kind} ({error})") from None


def _listed(value: Any, kind: str) -> Any:
    if isinstance(value, list | tuple):
        return [_listed(item, kind) for item in value]
    if kind == "float":
        return float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
