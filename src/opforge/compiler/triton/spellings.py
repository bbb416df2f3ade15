"""How Triton source spells each elementwise block. What is not Triton's own is in `kernels.gpu.cell_functions`."""

from opforge.compiler.staged.blocks import PASSING

_OWN = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin")
_UNARY = "acos acosh asin asinh atan atanh cosh expm1 log10 log1p log2 sigmoid sign sinh softplus tan tanh"
_BINARY = ("atan2", "floor_divide", "maximum", "minimum", "remainder")
_SIGNS = {"add": "+", "divide": "/", "logical_and": "*", "multiply": "*", "subtract": "-"}
_RELATIONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}

SPELLINGS = {
    **dict.fromkeys(PASSING, "{0}"),
    **{name: f"tl.{name}({{0}})" for name in _OWN},
    **{name: f"{name}({{0}})" for name in _UNARY.split()},
    **{name: f"{name}({{0}}, {{1}})" for name in _BINARY},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{name: f"truth({{0}} {relation} {{1}})" for name, relation in _RELATIONS.items()},
    "isnan": "truth({0} != {0})",
    "logical_not": "1.0 - {0}",
    "logical_or": "maximum({0}, {1})",
    "logical_xor": "truth({0} != {1})",
    "negative": "-{0}",
    "pow": "power({0}, {1})",
    "relu": "tl.where({0} < 0.0, 0.0, {0})",
    "round": "nearest({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "where": "tl.where({0} != 0.0, {1}, {2})",
}
