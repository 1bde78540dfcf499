"""What the checks found."""

import dataclasses
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from runner.checks.rounding import Verdict

MOST_FAILURES_SHOWN = 6


@dataclass
class Finding:
    """One comparison. `rounding` passes: the reference itself moves as far when it rounds."""

    check: str  # The check, or the pair of implementations.
    what: str
    status: Literal["ok", "rounding", "failed", "skipped"]
    where: str = ""  # The layer, weight, output or metric.
    example: str = ""
    error: float | None = None
    limit: float | None = None
    note: str = ""
    mode: str = ""
    layer: str | None = None  # For parity: the row of the table that it belongs in.
    worst: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, verdict: Verdict, check: str, what: str, **fields: Any) -> Self:
        status: Any = "rounding" if verdict.by_rounding else "ok" if verdict.passed else "failed"
        numbers: Any = {"error": verdict.error, "limit": verdict.limit, "note": verdict.problem}
        return cls(check, what, status, **numbers | fields)

    @property
    def severity(self) -> tuple[int, float]:
        return ("skipped", "ok", "rounding", "failed").index(self.status), self.error or 0.0

    def explain(self, sentence: str) -> None:
        self.note = "; ".join(filter(None, [self.note, sentence]))

    def __str__(self) -> str:
        place = [f"{self.what} {self.where}".strip(), self.mode, self.example]
        size = "" if self.error is None else f"error {self.error:.2g}"
        size += "" if self.limit is None else f", limit {self.limit:.2g}"
        parts = [self.check, ", ".join(filter(None, place)), size, self.note]
        return ": ".join(filter(None, parts))


def worst_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each thing compared, over all examples and rounds."""
    worst: dict[Any, Finding] = {}
    for each in findings:
        key = each.check, each.what, each.where, each.mode
        if key not in worst or each.severity > worst[key].severity:
            worst[key] = each
    return list(worst.values())


class CheckFailed(AssertionError):
    """`report` holds all the findings, those that passed too."""

    def __init__(self, report: "Report") -> None:
        super().__init__(report.account())
        self.report = report


@dataclass
class Report:
    """`speed` holds, by pair and mode, the reference's time over the candidate's."""

    findings: list[Finding] = field(default_factory=list)
    speed: dict[str, dict[str, float]] = field(default_factory=dict)

    def __add__(self, other: "Report") -> "Report":
        return Report(self.findings + other.findings, self.speed | other.speed)

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    def by_check(self) -> dict[str, list[Finding]]:
        groups: dict[str, list[Finding]] = {}
        for finding in self.findings:
            groups.setdefault(finding.check, []).append(finding)
        return groups

    def account(self) -> str:
        """The failures in words. Within a check, the one nearest to the cause comes first."""
        lines = []
        for check, failures in Report(self.failures).by_check().items():
            for failure in failures[:MOST_FAILURES_SHOWN]:
                lines += [str(failure), *worst_lines(failure)]
            if (rest := len(failures) - MOST_FAILURES_SHOWN) > 0:
                lines.append(f"{check}: and {rest} more")
        return "\n".join(lines)

    def require_passed(self) -> Self:
        __tracebackhide__ = True
        if self.failures:
            raise CheckFailed(self)
        return self

    def json(self) -> str:
        content = {"passed": not self.failures} | dataclasses.asdict(self)
        return json.dumps(_strict(content), indent=2) + "\n"


def worst_lines(finding: Finding) -> list[str]:
    return [
        f"    at {each['index']}: {each['value']:.7g} in place of {each['reference']:.7g}"
        for each in finding.worst
    ]


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number, so those become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    foreign = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if foreign else value
