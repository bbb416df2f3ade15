"""The fields of Paddle's protobuf messages that the reader needs."""

from opforge.readers.schemas import message_classes

_CLASSES = message_classes(
    "opforge_paddle",
    {
        "Program": {"blocks": (1, "Block*"), "version": (4, "Version")},
        "Version": {"number": (1, "int64")},
        "Block": {"variables": (3, "Variable*"), "operations": (4, "Operation*")},
        "Variable": {"name": (1, "string"), "type": (2, "Type"), "persistable": (3, "bool")},
        "Type": {"kind": (1, "int32"), "dense": (3, "Dense")},
        "Dense": {"tensor": (1, "Tensor"), "lod_level": (2, "int32")},
        "Tensor": {"dtype": (1, "int32"), "dims": (2, "int64*")},
        "Operation": {"inputs": (1, "Slot*"), "outputs": (2, "Slot*"), "type": (3, "string"), "attrs": (4, "Attr*")},
        "Slot": {"name": (1, "string"), "variables": (2, "string*")},
        # Text is read as bytes, because call stacks hold paths in the exporter's own encoding.
        "Attr": {
            "name": (1, "string"),
            "kind": (2, "int32"),
            "int": (3, "int32"),
            "float": (4, "float"),
            "text": (5, "bytes"),
            "ints": (6, "int32*"),
            "floats": (7, "float*"),
            "texts": (8, "bytes*"),
            "bool": (10, "bool"),
            "bools": (11, "bool*"),
            "block": (12, "int32"),
            "long": (13, "int64"),
            "blocks": (14, "int32*"),
            "longs": (15, "int64*"),
            "doubles": (16, "double*"),
            "variable": (17, "string"),
            "variables": (18, "string*"),
            "double": (19, "double"),
            "scalar": (20, "Scalar"),
            "scalars": (21, "Scalar*"),
        },
        "Scalar": {"kind": (1, "int32"), "bool": (2, "bool"), "long": (3, "int64"), "double": (4, "double")},
    },
)

ProgramMessage, TensorMessage = _CLASSES["Program"], _CLASSES["Tensor"]
