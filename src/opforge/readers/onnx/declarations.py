"""The signatures of ONNX Runtime's own operators, which the onnx package does not know."""

from collections.abc import Callable
from typing import Any, TypeVar

from onnx import defs, helper

from opforge.readers.onnx.site import Converter

MICROSOFT = "com.microsoft"

_Function = TypeVar("_Function", bound=Converter)
_OPTIONS, _KINDS = defs.OpSchema.FormalParameterOption, defs.OpSchema.AttrType
_MARKS = {"?": _OPTIONS.Optional, "*": _OPTIONS.Variadic}
# By the first letter of a type variable.
_TYPES = {
    "T": ("float16", "bfloat16", "float", "double"),
    "H": ("float16", "bfloat16", "float"),
    "F": ("float",),
    "Q": ("int8", "uint8"),
    "W": ("int8", "uint8", "int16", "uint16", "int32"),
    "I": ("int32",),
    "B": ("bool",),
    "A": ("float16", "bfloat16", "float", "int8", "uint8"),
}
_WITHOUT_DEFAULT: dict[Any, Any] = {int: _KINDS.INT, float: _KINDS.FLOAT, str: _KINDS.STRING}
_WITHOUT_DEFAULT |= {list[int]: _KINDS.INTS, list[float]: _KINDS.FLOATS, list[str]: _KINDS.STRINGS}

SCHEMAS: dict[str, defs.OpSchema] = {}
CONVERTERS: dict[str, Converter] = {}


def declared(
    op_type: str, signature: str, /, domain: str = MICROSOFT, **attributes: Any
) -> Callable[[_Function], _Function]:
    """Enter a converter and its operator's schema in the tables.

    `signature` is like "X W:Q B? -> Y". A name that ends in "?" is optional, and one that ends in "*" repeats. The type
    variable after a colon is T unless given, and inputs with the same one have the same dtype. Each attribute is given
    as its default or, if it has none, as its type.
    """
    inputs, outputs = ([_formal(word) for word in side.split()] for side in signature.split("->"))
    variables = sorted({formal.type_str for formal in (*inputs, *outputs)})
    schema = defs.OpSchema(
        op_type,
        domain,
        1,
        inputs=inputs,
        outputs=outputs,
        type_constraints=[(name, [f"tensor({dtype})" for dtype in _TYPES[name[0]]], "") for name in variables],
        attributes=[_attribute(name, default) for name, default in attributes.items()],
    )

    def enter(function: _Function) -> _Function:
        name = f"{domain}.{op_type}" if domain else op_type
        SCHEMAS[name], CONVERTERS[name] = schema, function
        return function

    return enter


def _formal(word: str) -> defs.OpSchema.FormalParameter:
    name, _, variable = word.partition(":")
    option = _MARKS.get(name[-1], _OPTIONS.Single)
    return defs.OpSchema.FormalParameter(
        name.rstrip("?*"), variable or "T", param_option=option, is_homogeneous=option != _OPTIONS.Variadic
    )


def _attribute(name: str, default: Any) -> defs.OpSchema.Attribute:
    if default in _WITHOUT_DEFAULT:
        return defs.OpSchema.Attribute(name, _WITHOUT_DEFAULT[default], required=False)
    return defs.OpSchema.Attribute(name, helper.make_attribute(name, default))
