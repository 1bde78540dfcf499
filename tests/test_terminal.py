"""Tables on a narrow terminal."""

import logging

from runner import terminal


def test_no_name_or_number_is_broken_at_80_columns(monkeypatch, caplog):
    monkeypatch.setattr(terminal, "line_width", lambda: 80)
    names = [f"val/measure_{number}" for number in range(14)]
    rows = [[step, *(step + number / 7 for number in range(14))] for step in (100, 200)]
    with caplog.at_level(logging.INFO):
        terminal.show_table(rows, ["step", *names])
    shown = "\n".join(caplog.messages)
    assert max(map(len, shown.splitlines())) <= 80
    assert {*names, *(terminal.number(cell) for row in rows for cell in row)} <= {*shown.split()}
