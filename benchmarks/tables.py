"""Markdown tables of the measurements in a file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

from benchmarks.jobs import JOBS, OURS
from benchmarks.wide import CASES, SCALES

Record = dict[str, Any]


def tables(records: list[Record], last: int) -> str:
    """Each row is of its `last` measurements, or of all for 0."""
    beside = _cells(records, ("job", "fraction", "side"), last)
    wide = _cells(records, ("case", "usual", "command", "scale"), last)
    both = "Usual | Ten times | Growth"
    parts = [
        _table(
            "Job | Side | Seconds | Range | Ratio to ours | Peak MB | Score | Steps | "
            "Points | Runs",
            _job_rows(beside),
        ),
        _table("One weight | µs a step | Range | Over the bare loop | Runs", _step_rows(beside)),
        _table(
            f"Usual size | Command | Seconds: {both} | Peak MB: {both} | Runs", _wide_rows(wide)
        ),
    ]
    return "\n\n".join(filter(None, parts))


def _cells(records: list[Record], keys: tuple[str, ...], last: int) -> dict[Any, list[Record]]:
    cells = defaultdict(list)
    for record in records:
        if keys[0] in record:
            cells[tuple(record[key] for key in keys)].append(record)
    return {key: runs[-last:] for key, runs in cells.items()}


def _table(header: str, rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(row) for row in rows]
    rule = " | ".join("---" for _ in header.split("|"))
    return "\n".join(f"| {line} |" for line in [header, rule, *lines]) if lines else ""


def _values(runs: list[Record], name: str) -> list[float]:
    return [run[name] for run in runs if run.get(name) is not None]


def _median(runs: list[Record], name: str, form: str) -> str:
    return format(median(values), form) if (values := _values(runs, name)) else ""


def _range(runs: list[Record], name: str, form: str) -> str:
    values = _values(runs, name)
    return f"{min(values):{form}} to {max(values):{form}}" if len(values) > 1 else ""


def _ratio(runs: list[Record], base: list[Record], name: str) -> str:
    above, below = _values(runs, name), _values(base, name)
    return f"{median(above) / median(below):.2f}x" if above and below else ""


def _count(runs: list[Record]) -> str:
    failed = sum("error" in run for run in runs)
    return f"{len(runs) - failed}" + (f", and {failed} failed" if failed else "")


def _in_order(cells: dict[Any, list[Record]]) -> list[Any]:
    def place(key: Any) -> tuple[int, float, int]:
        return list(JOBS).index(key[0]), -key[1], JOBS[key[0]].sides.index(key[2])

    return [(*key, cells[key]) for key in sorted(cells, key=place)]


def _job_rows(cells: dict[Any, list[Record]]) -> Iterator[list[str]]:
    for name, fraction, side, runs in _in_order(cells):
        if name == "overhead":
            continue
        job, score = JOBS[name], _median(runs, "score", ".4f")
        yield [
            job.title + (f", {fraction:.0%} of the training data" if fraction < 1 else ""),
            side,
            _median(runs, "seconds", ".2f"),
            _range(runs, "seconds", ".2f"),
            _ratio(runs, cells.get((name, fraction, OURS), []), "seconds"),
            _median(runs, "peak", ",.0f"),
            score and f"{job.score} {score}",
            *(_median(runs, count, ",.0f") for count in ("steps", "points")),
            _count(runs),
        ]


def _step_rows(cells: dict[Any, list[Record]]) -> Iterator[list[str]]:
    for name, fraction, side, runs in _in_order(cells):
        if name == "overhead":
            costs = _values(runs, "microseconds")
            bare = _values(cells.get((name, fraction, "bare"), []), "microseconds")
            yield [
                side + (f", {fraction:.0%} of the steps" if fraction < 1 else ""),
                _median(runs, "microseconds", ".0f"),
                _range(runs, "microseconds", ".0f"),
                f"{median(costs) - median(bare):+.0f}" if costs and bare else "",
                _count(runs),
            ]


def _wide_rows(cells: dict[Any, list[Record]]) -> Iterator[list[str]]:
    for case, usual, command in dict.fromkeys(key[:3] for key in cells):
        small, large = (cells.get((case, usual, command, scale), []) for scale in SCALES)
        row = [f"{usual:,} {CASES[case][1]}", command]
        for name, form in (("seconds", ".1f"), ("peak", ",.0f")):
            row += [_median(small, name, form), _median(large, name, form)]
            row.append(_ratio(large, small, name))
        yield [*row, f"{_count(small)}; {_count(large)}"]
