"""What the recorded programs are built with."""

import paddle
from paddle import nn

RELEASE = tuple(map(int, paddle.__version__.split(".")[:2]))
LEGACY = not paddle.get_flags("FLAGS_enable_pir_api")["FLAGS_enable_pir_api"]


def raw(type, inputs, output="Out", extra=(), dtype="float32", **attrs):
    """A legacy operator with attributes that the Python API no longer writes."""
    helper = paddle.base.layer_helper.LayerHelper(type)
    outputs = {slot: helper.create_variable_for_type_inference(dtype) for slot in (output, *extra)}
    helper.append_op(type=type, inputs=inputs, outputs=outputs, attrs=attrs)
    return outputs[output]


def parameter(*shape, low=-1.0):
    return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Uniform(low, 1.0))
