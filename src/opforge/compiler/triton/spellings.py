"""How Triton source spells each elementwise operator. What is not Triton's own is in `kernels.gpu.functions`."""

import math

import numpy as np

from opforge.compiler.staged.blocks import PASSING

_OWN = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin")
_UNARY = "acos acosh asin asinh atan atanh cosh expm1 log10 log1p log2 sigmoid sign sinh softplus sqrt tan tanh"
_BINARY = ("atan2", "floor_divide", "maximum", "minimum", "remainder")
_SIGNS = {"add": "+", "divide": "/", "multiply": "*", "subtract": "-"}
_RELATIONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_BITS = {"and": "&", "or": "|", "xor": "^"}

_OF_FLOATS = {
    **{name: f"tl.{name}({{0}})" for name in _OWN},
    **{name: f"{name}({{0}})" for name in _UNARY.split()},
    **{name: f"{name}({{0}}, {{1}})" for name in _BINARY},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    # Triton's own minus subtracts from 0, and so never gives -0.0.
    "negative": "{0} * -1.0",
    "pow": "power({0}, {1})",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "round": "nearest({0})",
}
_OF_INTEGERS = {
    **_OF_FLOATS,
    **dict.fromkeys(("ceil", "floor", "round"), "{0}"),
    **{name: f"integer_{name}({{0}}, {{1}})" for name in ("floor_divide", "pow", "remainder")},
    **{f"bitwise_{side}_shift": f"{side}_shift({{0}}, {{1}})" for side in ("left", "right")},
    **{f"{kind}_{name}": f"{{0}} {sign} {{1}}" for kind in ("bitwise", "logical") for name, sign in _BITS.items()},
    **dict.fromkeys(("bitwise_invert", "logical_not"), "~{0}"),
    "negative": "-{0}",
    "relu": "tl.where({0} < 0, 0, {0})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
}
_OF_ANY = {
    **{name: f"{{0}} {relation} {{1}}" for name, relation in _RELATIONS.items()},
    "isnan": "{0} != {0}",
    "where": "tl.where({0}, {1}, {2})",
}
# Powers with these exponents are quicker, and more exact, without a logarithm.
POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 4: "({0} * {0}) * ({0} * {0})"}
FLOAT_POWERS = {0.5: "half_power({0})", -0.5: "1.0 / half_power({0})", -1: "1.0 / {0}", -2: "1.0 / {0} / {0}"}

# In a cell every value is float32, and a truth value is 0 or 1.
OF_CELLS = {
    **dict.fromkeys(PASSING, "{0}"),
    **_OF_FLOATS,
    **{name: f"truth({text})" for name, text in _OF_ANY.items()},
    "logical_and": "{0} * {1}",
    "logical_not": "1.0 - {0}",
    "logical_or": "maximum({0}, {1})",
    "logical_xor": "truth({0} != {1})",
    "where": "tl.where({0} != 0.0, {1}, {2})",
}


def spelling(op: str, dtype: str) -> str:
    """For operands of this dtype. Each field takes a name."""
    return _OF_ANY.get(op) or (_OF_FLOATS if dtype.startswith("float") else _OF_INTEGERS)[op]


def type_text(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


def number_text(value: float, dtype: str) -> str:
    """Triton takes -0.0 for 0, so that and the numbers without a literal are given by their bits."""
    if dtype.startswith("float") and (not math.isfinite(value) or (value == 0 and math.copysign(1, value) < 0)):
        whole = dtype.replace("float", "int")
        return f"{number_text(np.array(value, dtype).view(whole).item(), whole)}.to(tl.{dtype}, bitcast=True)"
    return f"tl.full((), {value!r}, {type_text(dtype)})"
