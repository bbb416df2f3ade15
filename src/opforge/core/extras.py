"""Importing optional dependencies, with an error that says how to get them."""

import importlib
from types import ModuleType

from opforge.core.errors import MissingExtraError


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
