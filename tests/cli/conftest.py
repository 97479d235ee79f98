"""Runs commands in this process, inside a folder of their own."""

import shlex
from typing import NamedTuple

import pytest

from tests.cli import models
from truefuse.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def lines(self, text):
        return [line for line in self.out.splitlines() if text in line]


@pytest.fixture
def truefuse(capfd, tmp_path, monkeypatch):
    """Takes the words after `truefuse`, and checks the exit code. `relu.onnx` is there to be used."""
    monkeypatch.chdir(tmp_path)
    models.relu()

    def command(line, code=0):
        capfd.readouterr()
        outcome = Outcome(main(shlex.split(line)), *capfd.readouterr())
        assert outcome.code == code, outcome.out + outcome.err
        assert "Traceback" not in outcome.err and "internal error" not in outcome.err, outcome.err
        return outcome

    return command


@pytest.fixture
def refused(truefuse):
    """Checks that a command fails with one line on stderr, and gives that line."""

    def command(line, code=1):
        (message,) = truefuse(line, code).err.splitlines()
        return message

    return command
