import os
import sys

import numpy as np
import pytest

import attnmask as am
from attnmask._check import progress


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)


def check():
    assert am.check_causal(np.tanh, np.arange(8.0)[None]).ok


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_that_is_erased_at_the_end(monkeypatch):
    reader, writer = os.openpty()
    with open(writer, "w") as terminal, open(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        check()
        print("end", end="", file=terminal, flush=True)
        shown = ""
        while not shown.endswith("end"):
            shown += screen.read(4096).decode()
    assert "Probing [" in shown and "1/" in shown
    assert shown.split("\r")[-2].isspace()


def test_a_pipe_gets_nothing(capsys):
    check()
    assert capsys.readouterr() == ("", "")
