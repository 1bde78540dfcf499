"""Batch consistency: each example alone gives what it gives inside a padded batch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.batching.deal import Part
from runner.batching.source import Picks, Source
from runner.checks.alignment import Aligned, aligned
from runner.checks.examples import far_apart, part_of
from runner.checks.measure import coarsest
from runner.checks.report import Finding, worst_of_each
from runner.checks.rounding import judged
from runner.checks.settings import CheckSettings
from runner.checks.subject import Subject
from runner.checks.tracing import Call, Trace, label, leaves, opened, paired
from runner.engine.learner import Learner, Task
from runner.errors import headline, listed
from runner.metrics.mean import Mean
from runner.metrics.tally import Tally, flattened

CHECK = "batch_consistency"


def check_consistency(subject: Subject, options: CheckSettings) -> list[Finding]:
    # Without autocast, whose tolerance would hide most faults.
    trial = subject.start(subject.build(), precision="fp32")
    source = subject.scored(trial.sources)
    picks = far_apart(source, options.examples)
    if len(picks.indices) < 2:
        return [Finding(CHECK, "", "skipped", note=f"the {source.name} split has one example")]
    with trial.learner.evaluating():
        return _Consistency(trial.learner, source, picks, options.tolerance).findings()


class _Consistency:
    def __init__(
        self, learner: Learner, source: Source, picks: Picks, tolerance: float | None
    ) -> None:
        self.learner, self.source, self.picks, self.tolerance = learner, source, picks, tolerance
        self.rows = range(len(picks.indices))
        self.precision = coarsest(learner.modules.parameters())

    def findings(self) -> list[Finding]:
        task = self.learner.task
        batched = self._calls(self.rows)
        if crash := self._crash_alone():
            return [crash]
        findings = self._outputs(batched)
        if self.learner.whole_batch:
            note = "the task sets whole_batch, so its examples are meant to interact"
            findings.append(Finding(CHECK, "metrics and predictions", "skipped", note=note))
        else:
            findings += self._metrics(task, "metric")
            if hasattr(task, "evaluate"):
                findings += self._metrics(task.evaluate, "evaluation metric")
            if hasattr(task, "predict"):
                findings += self._predictions(task.predict)
        if any(finding.status == "failed" for finding in findings):
            findings[:0] = self._first_to_differ()
            if self._is_random():
                next(finding for finding in findings if finding.status == "failed").explain(
                    "the same batch gives another result each time, as with dropout left on"
                )
        return findings

    def _part(self, rows: Sequence[int]) -> Part:
        return part_of(self.source, self.picks.take(np.array(rows)))

    def _run(self, function: Task, rows: Sequence[int], draw: int = 0) -> Any:
        part = self._part(rows)
        self.learner.reseed(CHECK, draw, *rows)
        return self.learner.call(function, part)

    def _calls(self, rows: Sequence[int], inner: bool = False, draw: int = 0) -> list[Call]:
        with Trace(self.learner.model, inner, inputs=inner) as trace:
            self._run(self.learner.task, rows, draw)
        return trace.calls

    def _example(self, row: int) -> str:
        return f"example {self.picks.indices[row]} of {self.source.name}"

    def _crash_alone(self) -> Finding | None:
        try:
            with Trace(self.learner.model, inner=True, outputs=False) as trace:
                self._run(self.learner.task, [0])
        except Exception as error:
            where = label(trace.unfinished[-1].name) if trace.unfinished else "the task"
            excused = self.learner.whole_batch and not trace.unfinished
            note = f"a batch of one raises {headline(error)}"
            status: Any = "skipped" if excused else "failed"
            return Finding(CHECK, "error in", status, where, self._example(0), note=note)
        return None

    def _outputs(self, batched: list[Call]) -> list[Finding]:
        def pairs() -> dict[tuple[str, int], tuple[Any, Any]]:
            alones = [_numbered(self._calls([row])) for row in self.rows]
            # A task that calls the model once an example, or once a position, has no call to match.
            return {
                (key + found.path, found.row): self._without_padding(found)
                for key, call in _numbered(batched).items()
                if all(alone.keys() == _numbered(batched).keys() for alone in alones)
                for found in aligned([alone[key].output for alone in alones], call.output)
            }

        findings = self._judge("output of", pairs)
        note = "the model gave the task nothing that belongs to one example"
        return findings or [Finding(CHECK, "outputs", "skipped", note=note)]

    def _without_padding(self, found: Aligned) -> tuple[Any, Any]:
        """Even alone an example may be padded: to a multiple, or each word to its longest."""
        _, row, alone, batched = found
        if isinstance(alone, Tensor) and alone.shape == getattr(batched, "shape", None):
            fields = leaves(opened(self._part([row]).batch))
            masks = [v for name, v in fields if name.endswith("_mask") and isinstance(v, Tensor)]
            fitting = [mask.bool() for mask in masks if mask.shape == alone.shape[: mask.ndim]]
            if fitting:
                real = torch.stack(fitting).any(0).to(alone.device)
                return alone[real], batched[real]
        return alone, batched

    def _predictions(self, predict: Task) -> list[Finding]:
        batched = opened(self._run(predict, self.rows))
        if not isinstance(batched, list) or len(batched) != len(self.rows):
            note = f"predict must return a list of {len(self.rows)} results, one an example"
            return [Finding(CHECK, "predictions", "failed", note=note)]

        def pairs() -> dict[tuple[str, int], tuple[Any, Any]]:
            return {
                ("", row): _as_one_pair(opened(self._run(predict, [row])), [batched[row]])
                for row in self.rows
            }

        return self._judge("predictions", pairs)

    def _judge(self, what: str, pairs: Any) -> list[Finding]:
        def again() -> dict[tuple[str, int], Any]:
            return {key: alone for key, (alone, _) in pairs().items()}

        verdicts = judged(pairs(), self.precision, self.tolerance, again)
        return worst_of_each(
            Finding.of(verdict, CHECK, what, where=where, example=self._example(row))
            for (where, row), verdict in verdicts.items()
        )

    def _metrics(self, function: Task, what: str) -> list[Finding]:
        def totals(groups: Sequence[Sequence[int]]) -> dict[str, Any]:
            tally = Tally()
            for rows in groups:
                tally.add(flattened(self._run(function, rows)))
            return dict(totals_of(tally))

        def compared(rows: Sequence[int]) -> dict[str, Finding]:
            singly = [[row] for row in rows]
            pairs = paired(totals(singly), totals([rows]))
            verdicts = judged(pairs, self.precision, self.tolerance, lambda: totals(singly))
            named = f"examples {listed(self.picks.indices[list(rows)])} of {self.source.name}"
            return {
                name: Finding.of(verdict, CHECK, what, where=name, example=named)
                for name, verdict in verdicts.items()
            }

        findings = compared(self.rows)
        # A total belongs to no one example, so look for two that show the fault by themselves.
        vague = {name for name, finding in findings.items() if finding.status == "failed"}
        for row in self.rows[1:]:
            for name, finding in compared([0, row]).items() if vague else ():
                if name in vague and finding.status == "failed":
                    findings[name] = finding
                    vague.remove(name)
        return list(findings.values())

    def _first_to_differ(self) -> list[Finding]:
        batched = _numbered(self._calls(self.rows, inner=True))
        alones = [_numbered(self._calls([row], inner=True)) for row in self.rows]

        def worst(trees: list[Any], tree: Any, key: str) -> Finding | None:
            found = aligned(trees, tree, any_row=True)
            pairs = {(key + each.path, each.row): self._without_padding(each) for each in found}
            failures = [
                Finding.of(v, CHECK, "first to differ is", where=where, example=self._example(row))
                for (where, row), v in judged(pairs, self.precision, self.tolerance).items()
                if not v.passed
            ]
            return max(failures, key=lambda failure: failure.severity, default=None)

        for key, call in batched.items():
            calls = [alone[key] for alone in alones if key in alone]
            if len(calls) < len(alones):
                continue
            if finding := worst([each.output for each in calls], call.output, key):
                if worst([opened(each.inputs) for each in calls], opened(call.inputs), key):
                    caller = label(call.caller) if call.caller else "the task or the collation"
                    finding.explain(f"its inputs differ already, so look before it in {caller}")
                return [finding]
        return []

    def _is_random(self) -> bool:
        first, second = (
            dict(leaves([call.output for call in self._calls(self.rows, draw=draw)]))
            for draw in (0, 1)
        )
        verdicts = judged(paired(first, second), self.precision).values()
        return any(not verdict.passed and not verdict.problem for verdict in verdicts)


def totals_of(tally: Tally) -> Iterator[tuple[str, Any]]:
    """A mean's total and count, and any other metric's score, unless it has none on so few."""
    for name, metric in tally.values.items():
        if isinstance(metric, Mean):
            yield from ((f"{name} ({n})", float(getattr(metric, n))) for n in ("total", "count"))
        else:
            scores = opened(metric.compute())
            named = scores.items() if isinstance(scores, dict) and "" in scores else [("", scores)]
            for key, score in named:
                if score == score:
                    yield f"{name}/{key}" if key else name, score


def _numbered(calls: list[Call]) -> dict[str, Call]:
    seen: Counter[str] = Counter()
    numbered = {}
    for call in calls:
        seen[call.name] += 1
        again = f" (call {seen[call.name]})" if seen[call.name] > 1 else ""
        numbered[label(call.name) + again] = call
    return numbered


def _as_one_pair(alone: Any, batched: Any) -> tuple[Any, Any]:
    """Two predictions' floats as a tensor each, if all else in them is equal; else themselves."""
    sides = [dict(leaves(each)) for each in (alone, batched)]
    inexact = [{k: v for k, v in s.items() if isinstance(v, float | Tensor)} for s in sides]
    rest = [{k: (k in i) or v for k, v in s.items()} for s, i in zip(sides, inexact, strict=True)]
    if rest[0] != rest[1] or not inexact[0]:
        return repr(alone).removeprefix("[")[:-1], repr(batched)[1:-1]
    first, second = (
        torch.cat([torch.as_tensor(v).cpu().float().flatten() for v in each.values()])
        for each in inexact
    )
    return first, second
