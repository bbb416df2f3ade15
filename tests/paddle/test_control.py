"""Loops and branches. Their results are compared with Paddle's in test_operators.py."""

import json
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.readers.paddle.messages import ProgramMessage
from tests.paddle.test_operators import graph_of

DATA = Path(__file__).parents[1] / "data" / "paddle"
generations = pytest.mark.parametrize("generation", ["legacy", "pir"])


def loops_in(graph):
    return [node for node in graph.walk() if node.op in ("scan", "loop", "while_loop")]


@generations
@pytest.mark.parametrize(
    ("family", "case", "expected"),
    [
        ("loops", "running_sum 0", ["scan"]),
        ("loops", "appended 0", ["scan"]),
        ("loops", "nested 0", ["scan", "scan"]),
        ("loops", "halved 0", ["loop"]),
        ("cell_loops", "LSTM 2", ["scan"]),
        ("cell_loops", "GRU, backwards 0", ["scan"]),
        ("arrays", "two a step", ["scan"]),
    ],
)
def test_a_counted_loop_is_a_scan_and_appending_carries_no_array(generation, family, case, expected):
    nodes = loops_in(graph_of(f"{generation}_{family}", case))
    assert [node.op for node in nodes] == expected
    if expected[0] == "scan":
        assert all(value.ndim <= 2 for node in nodes for value in node.outputs[: node.attrs["carries"]])


@generations
def test_a_loop_over_a_cell_runs_fused(generation):
    program = of.compile(graph_of(f"{generation}_cell_loops", "LSTM 0"))
    assert [node.op for node in program.graph.walk() if node.op in ("scan", "recurrent")] == ["recurrent"]


@generations
def test_a_counted_loop_has_a_gradient(generation):
    graph = graph_of(f"{generation}_loops", "running_sum 0")
    program, x = of.compile(graph), np.random.default_rng(0).uniform(-1, 1, (2, 4, 3)).astype(np.float32)
    loss = of.trace(lambda x: of.core.replay.replay(graph, [x])[0].sum(), graph.inputs[0].type)
    _, gradient = of.compile(of.value_and_grad(loss, wrt=["x"]))(x)
    direction = np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) / 100
    change = program(x + direction)[0].sum() - program(x - direction)[0].sum()
    assert (gradient * direction).sum() == pytest.approx(change / 2, rel=1e-2)


@generations
def test_a_loop_of_no_steps(generation):
    x = np.ones((2, 1, 3), np.float32)
    assert of.compile(graph_of(f"{generation}_loops", "appended 0"))(x)[0].shape == (2, 0, 3)
    (last,) = of.compile(graph_of(f"{generation}_loops", "defined_inside 0"))(x[:, :0])
    np.testing.assert_array_equal(last, np.zeros((2, 3)))


def edited_blocks(copy_model, edit):
    path = copy_model("paddle/legacy_loops") / "model.pdmodel"
    message = ProgramMessage.FromString(path.read_bytes())
    edit(message.blocks)
    path.write_bytes(message.SerializeToString())
    return path


def test_unsupported_operators_in_blocks_are_listed_with_the_rest(copy_model):
    def rename(blocks):
        for operation in (operation for block in blocks for operation in block.operations):
            operation.type = {"tanh": "inner", "fill_any_like": "outer"}.get(operation.type, operation.type)

    with pytest.raises(of.ModelError, match=r"operators: inner, outer \(2 nodes\)$"):
        of.load(edited_blocks(copy_model, rename))
    path = copy_model("paddle/pir_loops") / "model.json"
    path.write_text(path.read_text().replace('"1.tanh"', '"1.inner"').replace('"1.full_like"', '"1.outer"'))
    with pytest.raises(of.ModelError, match=r"operators: inner, outer \(2 nodes\)$"):
        of.load(path)


@pytest.mark.parametrize("index", [0, 2, 99, -1])
def test_a_block_belongs_to_one_operator(copy_model, index):
    def redirect(blocks):
        loop = next(operation for operation in blocks[0].operations if operation.type == "while")
        next(attr for attr in loop.attrs if attr.name == "sub_block").block = index

    with pytest.raises(of.ModelError, match=f"names the block {index}, which is missing or belongs to another"):
        of.load(edited_blocks(copy_model, redirect))


def nested_program(folder, operator, depth):
    """`tanh(x)` in the innermost of `depth` blocks, each of which runs while, or if, the input `flag` is true."""
    document = json.loads((DATA / "pir_branches" / "model.json").read_text())
    ids = iter(range(3, 10**6))

    def typed(element, id):
        return {"%": id, "TT": {"#": "0.t_dtensor", "D": [{"#": f"0.t_{element}"}, [1], "NCHW", [], 0]}}

    def named(name, **more):
        return [{"N": key, "AT": {"#": "0.a_str", "D": value}} for key, value in {"name": name, **more}.items()]

    def block(operations, *yielded, args=()):
        return {"blocks": [{"args": args, "ops": [*operations, {"#": "2.yield", "I": [{"%": i} for i in yielded]}]}]}

    def level(x, left):
        result, argument = next(ids), -next(ids)
        entry = {"#": "1.tanh", "I": [{"%": x}], "O": [typed("f32", result)]}
        if left:
            inner, new = level(argument if operator == "while" else x, left - 1)
            if operator == "while":
                regions = [block([inner], 1, new, args=[{"#": argument, "TT": typed("f32", 0)["TT"]}])]
                entry |= {"#": "1.while", "I": [{"%": 1}, {"%": x}], "regions": regions}
            else:
                entry |= {"#": "1.if", "I": [{"%": 1}], "regions": [block([inner], new), block([], x)]}
        return entry, result

    outer, result = level(2, depth)
    document["program"]["regions"][0]["blocks"][0]["ops"] = [
        {"#": "1.data", "A": named("flag"), "O": [typed("bool", 1)]},
        {"#": "1.data", "A": named("x"), "O": [typed("f32", 2)]},
        outer,
        {"#": "1.fetch", "A": named("y", col=0), "I": [{"%": result}]},
    ]
    (folder / "model.json").write_text(json.dumps(document))
    return folder


def test_deep_nesting_is_read_or_refused_in_bounded_time(tmp_path):
    program = of.compile(of.load(nested_program(tmp_path, "if", 16)))
    assert [program([flag], [1.0])[0].item() for flag in (True, False)] == pytest.approx([np.tanh(1), 1])
    # These would never end if they ran.
    assert len(loops_in(of.load(nested_program(tmp_path, "while", 3)))) == 3
    with pytest.raises(of.ModelError, match=r"nested too deeply|traced"):
        of.load(nested_program(tmp_path, "while", 24))
    with pytest.raises(of.ModelError, match="nesting is deeper than the limit"):
        of.load(nested_program(tmp_path, "if", 40))
