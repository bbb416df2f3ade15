"""Files that declare more than they hold, or point where they should not, are refused cheaply by every reader."""

import cProfile
import json
import pstats
import shutil
import tracemalloc
from pathlib import Path

import onnx
import onnx.parser
import pytest
from onnx import TensorProto, helper

import opforge as of
from opforge.readers import limits
from opforge.readers.paddle.messages import ProgramMessage
from tests.readers.mindir_files import MindIR

MODELS = Path(__file__).parents[1] / "data" / "models"
MEGABYTE = 1 << 20


def write_onnx(folder, shape, pairs, weight=None):
    """Each writer makes a graph of tanh nodes, given as (input, output) numbers, where 0 is the model's input."""
    nodes = [helper.make_node("Tanh", [f"v{x}"], [f"v{y}"]) for x, y in pairs]
    inputs = [] if weight else [helper.make_tensor_value_info("v0", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info(f"v{pairs[-1][1]}", TensorProto.FLOAT, None)]
    model = helper.make_model(
        helper.make_graph(nodes, "net", inputs, outputs), opset_imports=[helper.make_opsetid("", 17)]
    )
    if weight:
        tensor = model.graph.initializer.add(name="v0", dims=shape, data_type=TensorProto.FLOAT)
        if isinstance(weight, bytes):
            tensor.raw_data = weight
        else:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=weight)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def write_mindir(folder, shape, pairs, weight=None):
    file = MindIR()
    if weight is None:
        file.input("v0", shape)
    elif isinstance(weight, bytes):
        file.parameter("v0", shape, data=weight)
    else:
        file.parameter("v0", shape, external={"location": weight, "length": 4 * shape[0]})
    file.save(folder, [file.node("Tanh", f"net:v{x}", name=f"v{y}") for x, y in pairs][-1])


def write_legacy(folder, shape, pairs, weight=None):
    program = ProgramMessage()
    block, first = program.blocks.add(), weight if isinstance(weight, str) else "v0"

    def operation(type, x, y):
        x = first if x == "v0" else x
        block.operations.add(
            type=type, inputs=[{"name": "X", "variables": [x]}], outputs=[{"name": "Out", "variables": [y]}]
        )

    for name in (first, *[f"v{y}" for _, y in pairs]):
        type = {"kind": 7, "dense": {"tensor": {"dtype": 5, "dims": shape}}}
        block.variables.add(name=name, type=type, persistable=name == first and weight is not None)
    if weight is None:
        operation("feed", "feed", first)
    for x, y in pairs:
        operation("tanh", f"v{x}", f"v{y}")
    operation("fetch", f"v{pairs[-1][1]}", "fetch")
    # A fluid folder, where each parameter is in the file that has its name.
    (folder / "__model__").write_bytes(program.SerializeToString())
    if isinstance(weight, bytes):
        description = block.variables[0].type.dense.tensor.SerializeToString()
        (folder / first).write_bytes(bytes(16) + len(description).to_bytes(4, "little") + description + weight)


def write_pir(folder, shape, pairs):
    def result(number):
        return [{"%": number + 1, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, shape, "NCHW", [], 0]}}]

    def named(name):
        return [{"N": "name", "AT": {"#": "0.a_str", "D": name}}, {"N": "col", "AT": {"#": "0.a_i32", "D": 0}}]

    ops = [{"#": "1.data", "A": named("x"), "I": [], "O": result(0)}]
    ops += [{"#": "1.tanh", "A": [], "I": [{"%": x + 1}], "O": result(y)} for x, y in pairs]
    ops += [{"#": "1.fetch", "A": named("y"), "I": [{"%": pairs[-1][1] + 1}], "O": []}]
    document = {"base_code": {"magic": "pir", "version": 4}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}
    (folder / "model.json").write_text(json.dumps(document))


each_writer = pytest.mark.parametrize("write", [write_onnx, write_mindir, write_legacy, write_pir])
each_writer_of_weights = pytest.mark.parametrize("write", [write_onnx, write_mindir, write_legacy])


def chain(length):
    return [(number, number + 1) for number in range(length)]


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_refused_cheaply(folder, reason):
    def load():
        with pytest.raises(of.ModelError, match=reason):
            of.load(folder)

    load()  # Imports the reader.
    assert peak_memory(load) < 4 * MEGABYTE


@each_writer
@pytest.mark.parametrize(("shape", "reason"), [([1] * 65, "rank 65"), ([2**31] * 3, "above the limit")])
def test_a_huge_input_is_refused(write, shape, reason, tmp_path):
    write(tmp_path, shape, chain(1))
    assert_refused_cheaply(tmp_path, reason)


@each_writer_of_weights
@pytest.mark.parametrize("shape", [[2**30], [2**20, 2**19], [2**62, 2**62], [-2, -2]])
def test_a_weight_that_is_larger_than_its_data_is_refused(write, shape, tmp_path):
    write(tmp_path, [4], chain(1), bytes(16))
    assert of.load(tmp_path).outputs[0].shape == (4,)
    write(tmp_path, shape, chain(1), bytes(16))
    assert_refused_cheaply(tmp_path, "bytes|above the limit|negative|size")


@each_writer
@pytest.mark.parametrize("pairs", [[(1, 1)], [(2, 1), (1, 2)]])
def test_a_cycle_is_refused(write, pairs, tmp_path):
    write(tmp_path, [2], pairs)
    assert_refused_cheaply(tmp_path, "before")


@each_writer
def test_too_many_nodes_are_refused(write, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 10)
    write(tmp_path, [2], chain(11))
    assert_refused_cheaply(tmp_path, "more than the limit of 10")


@each_writer_of_weights
@pytest.mark.parametrize(
    "name", ["../secret", "sub/../../secret", "..\\secret", "{root}/secret", "link", "door/secret"]
)
def test_a_file_outside_the_folder_is_not_read(write, name, tmp_path):
    folder = tmp_path / "model"
    (folder / "sub").mkdir(parents=True)
    (tmp_path / "secret").write_bytes(bytes(16))
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "door").symlink_to(tmp_path)
    write(folder, [4], chain(1), name.format(root=tmp_path))
    assert_refused_cheaply(folder, "not within the model's folder")


def test_overlapping_external_tensors_cannot_multiply_a_file(tmp_path):
    (tmp_path / "data").write_bytes(bytes(101_000))
    file = MindIR()
    for offset in range(1000):
        last = file.parameter(
            f"w{offset}", [25_000], external={"location": "data", "offset": offset, "length": 100_000}
        )
    file.save(tmp_path, last)
    assert_refused_cheaply(tmp_path, "overlap")


def write_onnx_text(folder, body):
    text = f'<ir_version: 9, opset_import: ["": 17]> net () => (float y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")


def write_mindir_node(folder, *node):
    file = MindIR()
    file.save(folder, file.node(*node))


def write_legacy_fill(folder, count):
    program = ProgramMessage()
    operations = program.blocks.add().operations
    attrs = [{"name": "shape", "kind": 11, "longs": [count]}]
    operations.add(type="fill_constant", outputs=[{"name": "Out", "variables": ["y"]}], attrs=attrs)
    operations.add(type="fetch", inputs=[{"name": "X", "variables": ["y"]}])
    (folder / "model.pdmodel").write_bytes(program.SerializeToString())


COUNT = 2**27
SCALARS = f"a = Constant<value_int=0>() b = Constant<value_int={COUNT}>() c = Constant<value_int=1>()"
REALS = f"a = Constant<value_float=0.0>() b = Constant<value_float={COUNT}.0>() c = Constant<value_float=1.0>()"


@pytest.mark.parametrize(
    ("write", "arguments"),
    [
        (write_mindir_node, ("Ones", (COUNT,), 43)),
        (write_mindir_node, ("Range", 0, COUNT, 1)),
        (write_legacy_fill, (COUNT,)),
        (write_onnx_text, (f"s = Constant<value_ints=[{COUNT}]>() y = ConstantOfShape(s)",)),
        (write_onnx_text, (f"{SCALARS} s = Constant<value_ints=[{COUNT}]>() y = Expand(a, s)",)),
        (write_onnx_text, (f"{SCALARS} y = Range(a, b, c)",)),
        (write_onnx_text, (f"{REALS} y = Range(a, b, c)",)),
    ],
)
def test_a_huge_constant_is_left_for_run_time(write, arguments, tmp_path):
    write(tmp_path, *arguments)
    assert of.load(tmp_path).outputs[0].shape == (COUNT,)
    assert peak_memory(lambda: of.load(tmp_path)) < MEGABYTE


def test_folding_cannot_multiply_a_small_file(tmp_path):
    doublings = " ".join(f"v{n + 1} = Concat<axis=0>(v{n}, v{n})" for n in range(32))
    write_onnx_text(tmp_path, f"v0 = Constant<value_floats=[1.0]>() {doublings} y = Neg(v32)")
    assert peak_memory(lambda: of.load(tmp_path)) < 80 * MEGABYTE


@pytest.mark.parametrize(
    "node",
    [
        "Conv<strides=[9000,9000], pads=[4500,4500,4500,4500]>(v, v)",
        "AveragePool<kernel_shape=[9000,9000], pads=[4500,4500,4500,4500]>(v)",
        "MaxPool<kernel_shape=[9000,9000], pads=[4500,4500,4500,4500]>(v)",
    ],
)
def test_a_costly_operator_does_not_run_while_loading(node, tmp_path):
    write_onnx_text(tmp_path, f"s = Constant<value_ints=[1,1,1,1]>() v = ConstantOfShape(s) y = {node}")
    assert of.load(tmp_path).outputs[0].shape == (1, 1, 2, 2)
    assert peak_memory(lambda: of.load(tmp_path)) < MEGABYTE


def test_nested_size_arithmetic_stops_at_a_limit(tmp_path):
    file = MindIR()
    size = file.node("TupleGetItem", file.node("Shape", file.input("x", [-1])), 0)
    for divisor in range(3, 60):
        size = file.node("ScalarFloorDiv", file.node("ScalarMul", size, size), divisor)
    assert_refused_cheaply(file.save(tmp_path, size), "a symbolic size grew past")


def test_tuples_cannot_multiply_a_small_file(tmp_path):
    for use in (lambda file, x: x, lambda file, x: file.node("Ones", x, 43), lambda file, x: file.node("Neg", x)):
        file = MindIR()
        doubled = file.constant(1)
        for _ in range(30):
            doubled = file.node("MakeTuple", doubled, doubled)
        file.save(tmp_path, use(file, doubled))
        assert_refused_cheaply(tmp_path, "limit")


def test_deep_nesting_is_refused(tmp_path):
    nested = ()
    for _ in range(limits.MAX_NESTING + 2):
        nested = (nested,)
    file = MindIR()
    assert_refused_cheaply(file.save(tmp_path, file.constant(nested)), "nesting is deeper")
    path = shutil.copytree(MODELS / "pir_flip_cross", tmp_path / "pir") / "model.json"
    path.write_text('{"base_code": ' + "[" * 100_000)
    assert_refused_cheaply(path, "damaged")


@each_writer
def test_work_and_memory_grow_linearly(write, tmp_path):
    def cost(length):
        write(tmp_path, [-1, 8], chain(length))
        # Counting calls does not depend on what else the machine is doing.
        with cProfile.Profile() as profile:
            assert len(of.load(tmp_path).nodes) == length
        return pstats.Stats(profile).total_calls, peak_memory(lambda: of.load(tmp_path))

    cost(1)
    (calls, memory), (more_calls, more_memory) = cost(200), cost(2000)
    assert more_calls < 11 * calls
    assert more_memory < 15 * memory
