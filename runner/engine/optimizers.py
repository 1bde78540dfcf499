"""Optimizers: parameter groups for any of torch's, and three that start and step faster."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.engine.world.shards import is_sharded
from runner.errors import UserError, suggest


@dataclass
class Grouped:
    """Builds an optimizer once the parameters are on their devices.

    A group takes the parameters whose names fit one of its `match` patterns and that have at most
    `max_dims` axes; its other keys are the optimizer's options. The first group that fits wins.
    """

    build: Callable[..., Optimizer]
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __call__(self, named: Mapping[str, nn.Parameter]) -> Optimizer:
        # Frozen ones are included, so that a callback can unfreeze them later.
        rest = {name: p for name, p in named.items() if p.is_floating_point() or p.is_complex()}
        groups = []
        for label, group in self.groups.items():
            options, key = dict(group), f"optimizer.groups.{label}"
            names = matching(named, options.pop("match", ["*"]), f"{key}.match")
            most = options.pop("max_dims", float("inf"))
            chosen = [rest.pop(n) for n in list(rest) if n in names and rest[n].ndim <= most]
            groups.append((key, options, chosen))
        listing = [{"params": chosen, **options} for _, options, chosen in groups if chosen]
        if not (rest or listing):
            raise UserError("The model has no parameters to train.")
        optimizer = self.build(([{"params": list(rest.values())}] if rest else []) + listing)
        valid = [*optimizer.defaults, "match", "max_dims"]
        for key, options, _ in groups:
            for option in options.keys() - valid:
                raise UserError(f"{key}.{option} is not an option. {suggest(option, valid)}")
        return optimizer


def matching(names: Iterable[str], patterns: str | Sequence[str], key: str) -> set[str]:
    """The names that fit a shell pattern, or lie inside a module that does."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        fits = {n for n in names if fnmatchcase(n, str(pattern)) or fnmatchcase(n, f"{pattern}.*")}
        if not fits:
            raise UserError(f"{key}: {pattern} matches no parameter. {suggest(pattern, names)}")
        found |= fits
    return found


class _Lean(Optimizer):
    """torch's own methods without the decorators that import `torch._dynamo`, which takes over a
    second and is needed only to compile an optimizer. Fused kernels are used where they apply.
    """

    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)
    _plain_step: Callable[..., Any]

    def _fuse(self) -> None:
        parameters = [p for group in self.param_groups for p in group["params"]]
        if self.defaults["fused"] is not None or self.defaults["foreach"] is not None:
            return
        if any(map(is_sharded, parameters)):
            self._set(foreach=False)  # Sharded and whole tensors cannot share one kernel call.
        elif all(map(_fusable, parameters)):
            self._set(fused=True)

    def _set(self, **options: Any) -> None:
        for group in (self.defaults, *self.param_groups):
            group.update(options)
        self._step_supports_amp_scaling = self.defaults["fused"]

    def step(self, closure: Any = None) -> Any:
        with torch.no_grad():
            return self._plain_step(closure)


def _fusable(parameter: nn.Parameter) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")


class Adam(_Lean, torch.optim.Adam):
    _plain_step = inspect.unwrap(torch.optim.Adam.step)

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, **options)
        self._fuse()


class AdamW(Adam, torch.optim.AdamW):
    pass


class SGD(_Lean, torch.optim.SGD):
    _plain_step = inspect.unwrap(torch.optim.SGD.step)

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, **options)
        if not any(group["dampening"] for group in self.param_groups):
            self._fuse()

    def step(self, closure: Any = None) -> Any:
        """The fused kernel takes no sparse gradient, and wants momentum for all or for none."""
        for group in self.param_groups if self.defaults["fused"] else ():
            for parameter in (p for p in group["params"] if p.grad is not None):
                if parameter.grad.is_sparse:
                    self._set(fused=False)
                elif group["momentum"] and parameter not in self.state:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return super().step(closure)
