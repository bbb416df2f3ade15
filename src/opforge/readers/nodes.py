"""Converting a file's nodes: errors that say where, and attributes that cannot be ignored by accident."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opforge.core.errors import MissingExtraError, ModelError, OpforgeError
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, printable


@contextmanager
def converting(where: str) -> Iterator[None]:
    """Turn any failure into a `ModelError` that starts with `where`, such as "node 'conv_3' (Conv)".

    A damaged file can put anything anywhere, so a converter does not check for what Python already refuses.
    """
    if (trace := Trace.current()) is not None:
        trace.place = where
    try:
        yield
    except MissingExtraError:
        raise
    except OpforgeError as error:
        raise ModelError(printable(f"{where}: {error}")) from error.__cause__
    except OSError as error:
        raise ModelError(printable(f"{where}: cannot be read ({error})")) from error
    except Exception as error:
        raise ModelError(printable(f"{where}: damaged or unsupported ({type(error).__name__}: {error})")) from error


def traced() -> Tensor:
    """The `like` for `ops.full`, `ops.arange` and their kin, which without it allocate whatever size a file names."""
    return Trace.active().constant(False)


def require_supported(
    format: str, used: Iterable[str], supported: Container[str], attributes: Iterable[tuple[str, str, Any]]
) -> None:
    """Raise one error for all that a file is seen to need and opforge lacks, before any node is converted.

    `used` has the operator of each node. `attributes` has the operator, name and value of each unsupported attribute.
    """
    counts = Counter(name for name in used if name not in supported)
    lacking = {
        "operator": [(name or "''") + (f" ({n} nodes)" if n > 1 else "") for name, n in sorted(counts.items())],
        "attribute": sorted({f"{operator} with {name}={_brief(value)}" for operator, name, value in attributes}),
    }
    lists = [f"{kind}{'s' * (len(items) > 1)}: {', '.join(items)}" for kind, items in lacking.items() if items]
    if lists:
        raise ModelError("; ".join(f"unsupported {format} {each}" for each in lists))


class Attributes:
    """A node's attributes. Call `require_all_read` after its converter, so that one nobody looked at is refused.

    >>> attrs = Attributes({"axis": 1, "mode": "wrap", "use_cudnn": True}, ignored={"use_cudnn"})
    >>> attrs["axis"], attrs.get("keepdims", False)
    (1, False)
    >>> attrs.require_all_read()
    Traceback (most recent call last):
    opforge.core.errors.ModelError: unsupported attribute mode='wrap'
    """

    def __init__(self, values: Mapping[str, Any], ignored: Container[str] = ()) -> None:
        self._values = values
        self._unread = {name for name in values if name not in ignored}

    def __contains__(self, name: str) -> bool:
        """Whether the node has the attribute. Asking does not count as reading it."""
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise ModelError(f"the attribute {name} is missing")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self._values.get(name, default)

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute of which only the `allowed` values are implemented. The first of them is its default."""
        value = self.get(name, allowed[0])
        if value not in allowed:
            raise ModelError(f"{name}={_brief(value)} is not supported, only {' or '.join(map(repr, allowed))}")
        return value

    def ignore(self, *names: str) -> None:
        """Declare that these attributes do not affect the result."""
        self._unread.difference_update(names)

    def require_all_read(self) -> None:
        if self._unread:
            listed = [f"{name}={_brief(self._values[name])}" for name in sorted(self._unread)]
            raise ModelError(f"unsupported attribute{'s' if len(listed) > 1 else ''} {', '.join(listed)}")


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
