import json
from typing import NamedTuple

import pytest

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


@pytest.fixture
def opforge(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run
