from typing import Any


def __getattr__(name: str) -> Any:
    if not name.startswith("plan_"):
        raise AttributeError(name)
    return lambda call: "no kernel for this call"
