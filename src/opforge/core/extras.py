"""Importing optional dependencies, with an error that says how to get them, and without their usage reports."""

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator
from types import ModuleType

from opforge.core.errors import MissingExtraError

# Each runtime decides once, while it is imported, whether to store an id and report to its maker. OpenVINO accepts
# releases of openvino-telemetry that predate its variable, and those spare only CI jobs.
_NO_USAGE_REPORTS = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}
# Without it, two threads would take each other's settings for the user's.
_environment_lock = threading.RLock()


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, ours or a third party's, which needs the packages of `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "opforge":
            raise
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed: pip install 'opforge[{extra}]'"
        ) from None


@contextlib.contextmanager
def without_usage_reports() -> Iterator[None]:
    """Every import of OpenVINO or ONNX Runtime belongs in this block, which leaves the environment as it found it."""
    with _environment_lock:
        before = {name: os.environ.get(name) for name in _NO_USAGE_REPORTS}
        try:
            os.environ.update(_NO_USAGE_REPORTS)
            yield
        finally:
            for name, setting in before.items():
                if setting is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = setting
