"""The exceptions that opforge raises."""


class OpforgeError(Exception):
    """Base class of every opforge error."""


class ShapeError(OpforgeError, ValueError):
    """A shape, rank or axis breaks an operator's rule."""


class LengthError(OpforgeError, ValueError):
    """A sequence length is negative or longer than its axis."""


class DTypeError(OpforgeError, TypeError):
    """A dtype, or the kind of an argument, is not one the operator takes."""


class ModelError(OpforgeError):
    """A model is damaged, or uses something that a reader or backend does not support."""


class ArgumentError(OpforgeError, ValueError):
    """An argument's value is not allowed, for a reason other than shape, dtype or length."""


class BoundsError(OpforgeError, IndexError, ValueError):
    """An index lies outside its axis."""


class GradientError(OpforgeError):
    """A gradient was asked of something that has none."""


class TracingError(OpforgeError, TypeError):
    """A traced value was used where data is needed, or outside its trace."""


class UndecidableError(ShapeError):
    """A comparison of symbolic dims has no single answer."""


class MissingExtraError(OpforgeError, ImportError):
    """An optional dependency is not installed."""
