"""Writing small MindIR files, for what MindSpore would not export."""

from opforge.readers.mindir.schema import MESSAGES

DTYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9}


class MindIR:
    def __init__(self):
        self.model = MESSAGES["Model"](little_endian=True)
        self.graph = self.model.graph
        self.graph.name = "net"
        self._count = 0

    def input(self, name, shape, dtype="float32"):
        self.graph.inputs.add(name=f"net:{name}").tensors.add(dims=shape, dtype=DTYPES[dtype])
        return f"net:{name}"

    def parameter(self, name, shape, **fields):
        self.graph.parameters.add(name=f"net:{name}", dims=shape, dtype=DTYPES["float32"], **fields)
        return f"net:{name}"

    def node(self, op, *arguments, name=None, **attributes):
        """Arguments that are not strings become constants."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in arguments]
        primitive = self.model.primitives.add(name=self._next_name(), op=op)
        for key, value in attributes.items():
            _fill(primitive.attributes.add(name=key), value)
        return self.call(primitive.name, *inputs, name=name)

    def call(self, callee, *inputs, name=None):
        output = self._next_name() if name is None else f"net:{name}"
        return self.graph.nodes.add(op_type=f"REF::{callee}", inputs=inputs, outputs=[output]).outputs[0]

    def constant(self, value):
        node = self.graph.nodes.add(op_type="Constant", outputs=[self._next_name()])
        _fill(node.attributes.add(name="value"), value)
        return node.outputs[0]

    def function(self, name, body):
        """Add a function without arguments, which returns what `body()` does."""
        outer, self.graph = self.graph, self.model.functions.add(name=name)
        self.graph.outputs.add(name=body())
        self.graph = outer
        return name

    def save(self, folder, result):
        self.graph.outputs.add(name=result)
        (folder / "model.mindir").write_bytes(self.model.SerializeToString())
        return folder / "model.mindir"

    def _next_name(self):
        self._count += 1
        return f"net:{self._count}"


def _fill(attribute, value):
    if isinstance(value, tuple):
        attribute.kind = 20
        for item in value:
            _fill(attribute.items.add(), item)
    elif isinstance(value, str):
        attribute.kind, attribute.string = 8, value.encode()
    else:
        attribute.kind, attribute.int = 9 if isinstance(value, bool) else 7, int(value)
