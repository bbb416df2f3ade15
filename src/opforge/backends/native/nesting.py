"""Which of a node's operands each input of its branches or bodies starts from."""

from opforge.core.graph import Node
from opforge.core.origins import Origins
from opforge.ops.control import COND, branch_operands
from opforge.ops.loops import LOOP, WHILE_LOOP, while_operands
from opforge.ops.loops.general import lasting_symbols


def nested_origins(node: Node, outer: Origins) -> dict[str, Origins]:
    """For each graph of a `cond` or a loop, by the name of its attribute."""
    attrs, changing = node.attrs, set[str]()
    if node.operator is COND:
        operands = dict(zip(("if_true", "if_false"), branch_operands(node.inputs[1:], attrs["if_true"]), strict=True))
    elif node.operator is WHILE_LOOP:
        carried, for_condition, for_body = while_operands(node.inputs, attrs["condition"], attrs["body"])
        operands = {"condition": [*carried, *for_condition], "body": [*carried, *for_body]}
    elif node.operator is LOOP:
        body, operands = attrs["body"], {"body": node.inputs[1:]}
        given = {name for name, (value, _) in body.sources.items() if value.producer is None}
        changing = given - lasting_symbols(body, attrs["carries"])
    else:
        operands = {"body": node.inputs}
    return {name: Origins(attrs[name], outer, values, changing) for name, values in operands.items()}
