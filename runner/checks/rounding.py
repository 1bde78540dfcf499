"""Telling a fault from rounding.

Some results are ill-conditioned: a gradient that is zero on paper, one behind a ReLU whose input
is within rounding of zero, a prediction that is a tie. No fixed tolerance suits them. So when a
result is over its tolerance, the reference runs again with its operands disturbed in their last
bits, and a difference is excused only if the reference itself moves about as far.
"""

import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from runner.checks.measure import TOLERANCES, Spread, coarsest, difference, is_inexact

K = TypeVar("K", bound=Hashable)
# The operations that add up many terms, which is where implementations differ.
SUMMING = re.compile(
    r"mm$|mv$|convolution|norm(?!al)|softmax|attention|transformer|rnn|lstm|linear|sum$|mean$|^var"
)
PROBES = 6
MARGIN = 3
WIDE_ULPS = 16  # 32- and 64-bit sums round at every term. 16-bit ones round once, at the end.


class Verdict(NamedTuple):
    error: float
    limit: float
    problem: str = ""
    by_rounding: bool = False  # Whether it passes only because the reference moves as far.

    @property
    def passed(self) -> bool:
        return self.by_rounding or self.error <= self.limit


class Jitter(TorchDispatchMode):
    """Disturbs operands, forward and backward. Each odd probe mirrors the one before it, so that
    one of the two crosses any threshold that lies within rounding.
    """

    def __init__(self, precision: torch.dtype, probe: int, least: float) -> None:
        super().__init__()
        self._least = least
        self._precision, self._seed, self._sign = precision, probe // 2, (-1) ** probe
        self._generators: dict[torch.device, torch.Generator] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under it, and torch's guard takes seconds to import.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if SUMMING.search(func.overloadpacket.__name__) and not func._schema.is_mutable:
            args = [self._disturbed(operand) for operand in args]
        return func(*args, **(kwargs or {}))

    def _disturbed(self, x: Any) -> Any:
        # Vectors are left alone, since batch norm updates its statistics in place.
        plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if not plain or x.is_nested or x.ndim < 2 or x.dtype not in TOLERANCES:
            return x
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device).manual_seed(self._seed)
        kind = coarsest([self._precision, x])
        size = torch.finfo(kind).eps
        size = max(size * WIDE_ULPS, self._least) if kind.itemsize > 2 else size
        noise = torch.empty_like(x).uniform_(-size, size, generator=self._generators[x.device])
        # Whole numbers, such as masks and counts, are exact. A clone keeps the memory layout.
        return x.clone().addcmul_(x.where(x.frac().abs() > 0, 0), noise, value=self._sign)


def judged(
    pairs: Mapping[K, tuple[Any, Any]],
    precision: torch.dtype,
    tolerance: float | None = None,
    again: Callable[[], Mapping[K, Any]] | None = None,
    least: float = 0.0,
) -> dict[K, Verdict]:
    """Judge each (reference, value). `again` computes the references anew, under the same keys.

    `least` is a relative disturbance that rounding is known to reach here.
    A `tolerance` that the user gave is taken at its word, and nothing is excused beyond it.
    """
    verdicts = {key: _verdict(*pair, precision, tolerance) for key, pair in pairs.items()}
    moved: dict[K, Spread] = {}
    for probe in range(PROBES if again and tolerance is None else 0):
        doubtful = [k for k, v in verdicts.items() if not v.passed and _may_round(v, *pairs[k])]
        if not (doubtful and again):
            break
        with Jitter(precision, probe, least):
            disturbed = again()
        for key in disturbed.keys() & doubtful:
            found = difference(pairs[key][0], disturbed[key])
            if not is_inexact(pairs[key][0]):
                verdicts[key] = verdicts[key]._replace(by_rounding=found.error > 0)
                continue
            moved[key] = Spread(*map(max, moved.get(key, Spread()), found.spread))
            if (excused := _verdict(*pairs[key], precision, None, moved[key])).passed:
                verdicts[key] = excused._replace(by_rounding=True)
    return verdicts


def _verdict(
    reference: Any,
    value: Any,
    precision: torch.dtype,
    tolerance: float | None,
    moved: Spread | None = None,
) -> Verdict:
    if not is_inexact(reference):
        found = difference(reference, value)
        return Verdict(found.error, 0.0, found.problem)
    # Python's floats, such as a task's scores, seldom come from anything finer than float32.
    own = torch.float32 if isinstance(reference, float) else reference
    kind = coarsest([precision, own, value])
    limit = TOLERANCES[kind] if tolerance is None else tolerance
    # In 16 bits, any element that is small beside the others can be 10% off.
    coarse = 10 * TOLERANCES[kind] if kind.itemsize == 2 else 0
    found = difference(reference, value, MARGIN * moved.peak if moved else 0, coarse)
    if moved and found.scale:
        limit = max(limit, MARGIN * moved.total / found.scale)
    elif moved and not found.problem and found.spread.peak <= MARGIN * moved.peak:
        limit = math.inf
    return Verdict(found.error, limit, found.problem)


def _may_round(verdict: Verdict, reference: Any, value: Any) -> bool:
    if isinstance(reference, Tensor) or isinstance(value, Tensor):
        return not verdict.problem
    return reference == reference and value == value  # Not NaN.
