"""The progress bar of long loops."""

import pytest

from mxgen import progress


@pytest.mark.parametrize(("terminal", "patience", "shown"), [("1", 0, True), ("1", 60, False), ("0", 0, False)])
def test_only_a_long_loop_on_a_terminal_shows_one(terminal, patience, shown, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    assert list(progress.tracked(range(3), "Packing layers")) == [0, 1, 2]
    out, error = capsys.readouterr()
    assert not out and ("Packing layers" in error if shown else not error)
