"""Asking for float32 in an IR file, on processors where OpenVINO's default is bfloat16 or float16."""

import functools
from typing import Any

from opforge.backends.openvino.settling import settle
from opforge.core.extras import without_usage_reports

with without_usage_reports():
    import openvino as ov

# Python cannot construct this attribute, so it is read from a model. Its older form, "precise", goes in OpenVINO 2027.
_MARKED_MODEL = b"""<net version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="" element_type="f32"/>
<rt_info><attribute name="DisablePrecisionConversion" version="0" value="dynamic:bf16,f16"/></rt_info>
<output><port id="0" precision="FP32"/></output></layer>
<layer id="1" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
</layers><edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


@functools.cache
def _marked_node() -> Any:
    return ov.Core().read_model(_MARKED_MODEL).get_parameters()[0]


def keep_precision(model: Any) -> None:
    """Mark every node of the model, those in its loops and branches included."""
    settle(model)
    marks = list(_marked_node().get_rt_info().items())
    for node in model.get_ops():
        for name, mark in marks:
            node.set_rt_info(mark, name)
        for body in _bodies(node):
            keep_precision(body)


def _bodies(node: Any) -> list[Any]:
    if node.get_type_name() == "If":
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if node.get_type_name() == "Loop" else []
