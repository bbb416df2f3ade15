import contextlib
import functools
import json
from typing import NamedTuple

import pytest

from opforge.backends.common.foreign import runtime_errors
from opforge.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def assert_fails(self, *fragments, status=1):
        assert (self.status, self.out) == (status, "")
        assert self.err.startswith("error: ") and self.err.count("\n") == 1 and "OPFORGE_TRACEBACK" not in self.err
        for fragment in fragments:
            assert fragment in self.err


class LocalWorker(contextlib.AbstractContextManager):
    """A `Worker` without its process, which takes longer to start than most tests take to run."""

    def __init__(self, load, seconds):
        self._load = functools.cache(load)

    def wait_until_loaded(self):
        with runtime_errors("loading"):
            self._load()

    def __call__(self, argument):
        with runtime_errors("running"):
            return self._load()(argument)

    def __exit__(self, *exception):
        pass


@pytest.fixture
def opforge(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and its check in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("opforge.checking.check.Worker", LocalWorker)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run
