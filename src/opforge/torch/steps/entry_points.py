"""The functions that run a whole loop, which `fusing_in_graph` keeps Dynamo from compiling by themselves."""

from collections.abc import Callable
from typing import Any

ENTRY_POINTS: list[Callable[..., Any]] = []
