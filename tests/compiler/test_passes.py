"""Each pass of the resident schedule by itself. None of these tests compiles machine code."""

from dataclasses import replace

import numpy as np
import pytest

from opforge import ops
from opforge.compiler.analysis.axes import Place, quotient
from opforge.compiler.analysis.canonical import CORE, canonical
from opforge.compiler.analysis.hoisting import hoisted
from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.padding import masked
from opforge.compiler.analysis.sinking import sunk
from opforge.compiler.analysis.sweeps import MAX_OPERATIONS, Role
from opforge.compiler.ir.lowering import lower
from opforge.compiler.ir.nodes import LANE, Buffer, Element, Index, Nest, Number, Phase, Statement, TileProgram
from opforge.compiler.ir.verifying import InvalidProgram, verify_nests, verify_program, verify_sweep
from opforge.compiler.llvm.resident import kernel_text
from opforge.compiler.loops import explain, require_fusable
from opforge.compiler.schedule.blocking import Machine, blocking
from opforge.compiler.schedule.fusion import fused
from opforge.compiler.schedule.phases import is_product, with_phases
from opforge.compiler.schedule.resident import schedules
from opforge.compiler.schedule.tiling import tilings
from opforge.core.dims import substitute, symbol
from opforge.core.replay import replay
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import trace
from opforge.core.types import TensorType
from opforge.ops.annotating import with_gradient
from opforge.ops.loops import LoopBody
from opforge.transforms.refusals import Unfusable
from tests.compiler.bodies import LOOPS, Loop, attention, biquad, delta_rule, normal, selective_scan

AVX2 = Machine(32, 16)


def scheduled(loop, backward=False):
    return schedules(loop.sweep(backward), (), False, AVX2)


def phased(loop, backward=False):
    sweep = loop.sweep(backward)
    return with_phases(*lower(sweep, tilings(sweep, {}, 32)[0], False))


def independent_sizes(loop, backward=False):
    found = independence(loop.sweep(backward))
    return found.rows and found.rows.size, [axis.size for axis in found.others]


def test_the_canonical_form_has_core_operators_only_and_the_same_results():
    def step(x, w):
        y = ops.gelu(ops.layer_norm(x)) @ w
        return ops.log_softmax(y), ops.argmin(x, 1), ops.split(x, 2, 1)[1], ops.take(x, [1, 3], 1), ops.expand_dims(y)

    x, w = normal(3, 4), normal(4)
    graph = trace(step, TensorType("float32", (3, 4)), TensorType("float32", (4,)))
    core = canonical(graph)
    assert {node.op for node in core.nodes} <= CORE - {"take"}

    def counting(op, inputs, attrs):
        count = np.float32(np.prod([inputs[0].shape[axis] for axis in attrs["axes"]])) if op.name == "count" else None
        return op(*inputs, **attrs) if count is None else np.asarray(count)

    for found, expected in zip(replay(core, [x, w], counting), step(x, w), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_equal_calls_are_merged():
    graph = trace(lambda x: ops.exp(x) * ops.exp(x), TensorType("float32", (3,)))
    assert [node.op for node in canonical(graph).nodes] == ["exp", "multiply"]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda h, x: [h + ops.sort(x)], "it uses top_k"),
        (lambda h, x: [h + x.astype("float16").astype("float32")], "it computes in float16"),
        (lambda h, x: [h + ops.random_normal(x.shape, like=x)], "draws random numbers"),
        (lambda h, x: [sum([x] * (MAX_OPERATIONS + 1), h)], f"the limit is {MAX_OPERATIONS}"),
    ],
)
def test_a_step_outside_the_core_is_refused(step, cause):
    with pytest.raises(Unfusable, match=cause):
        require_fusable(Loop.of(step, [normal(2, 3)], [normal(4, 2, 3)]).body)


def test_large_products_take_the_staged_schedule_or_run_as_written():
    def body(width, rank):
        shape = (4, *[1] * (rank - 2), width)
        types = [[TensorType("float32", own)] for own in (shape, shape, (width, width))]
        return LoopBody.trace(lambda h, x, w: [ops.tanh(h[0] @ w[0] + x[0])], *types)

    assert "resident" in explain(body(16, 2)) and "resident" not in explain(body(2048, 2))
    require_fusable(body(2048, 2))
    with pytest.raises(Unfusable, match="large products"):
        require_fusable(body(2048, 3))


def test_quotients_of_sizes():
    rows, source = symbol("B"), symbol("S")
    assert quotient(rows * source * 6, rows * 2) == source * 3
    assert quotient(rows * (source + 2), rows) == source + 2
    assert quotient(rows, source) is quotient(rows * 3, 2) is quotient(4, rows) is None


@pytest.mark.parametrize("backward", [False, True])
def test_independent_axes(backward):
    assert independent_sizes(selective_scan(), backward) == (2, [72])
    assert independent_sizes(delta_rule(), backward) == (2, [3, 40])
    assert independent_sizes(attention(), backward) == (9, [])


def test_an_axis_is_followed_through_a_reshape_that_merges_it():
    rows = independence(delta_rule().sweep()).rows
    assert {place for value, place in rows.places.items() if value.shape[0] == 6} == {Place(0, 3)}


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - ops.mean(h, 0),
        lambda h: ops.reverse(h, 0),
        lambda h: ops.cumulative_sum(h, 0),
        lambda h: h.T,
        lambda h: h @ h.T,
        lambda h: ops.concat([h[1:], h[:1]]),
        lambda h: h.reshape(2, 8).T.reshape(4, 4),
    ],
)
def test_rows_that_meet_are_not_independent(mix):
    assert independent_sizes(Loop.of(lambda h, x: [mix(h) + x], [normal(4, 4)], [normal(3, 4, 4)]))[0] is None


@pytest.mark.parametrize(("rule", "is_cut"), [(lambda g: g * 2, True), (lambda g: ops.tanh(g), False)])
def test_shares_of_a_gradient_pass_only_through_a_linear_rule(rule, is_cut):
    def step(h, x):
        (x,) = with_gradient([x], [x], [], Subgraph(trace(rule, x.type)))
        return [h * x[:, None]]

    loop = Loop.of(step, [normal(3, 16)], [normal(5, 3)])
    assert independent_sizes(loop) == (3, [16])
    assert independent_sizes(loop, backward=True) == (3, [16] if is_cut else [])


@pytest.mark.parametrize("backward", [False, True])
def test_no_batch_size_or_source_length_changes_the_code(backward):
    def texts(loop):
        return [kernel_text(schedule) for schedule in scheduled(loop, backward)]

    def unsliced(rows, source):
        def step(h, x, memory):
            return [(ops.softmax((memory * (h + x)[:, None]).mean(2))[..., None] * memory).sum(1)]

        return Loop.of(step, [normal(rows, 32)], [normal(2, rows, 32)], [normal(rows, source, 32)])

    assert texts(unsliced(3, 10)) == texts(unsliced(50, 47))
    assert texts(selective_scan(rows=2)) == texts(selective_scan(rows=9))


def test_wide_cuts_and_large_tables_move_before_the_loop():
    def step(h, x, token, table, v):
        return [h * x[:, :16] + x[:, 16:17] + ops.take(table, token, 0) * ops.softmax(v) * ops.exp(v)]

    loop = Loop.of(step, [normal(2, 16)], [normal(3, 2, 17), np.ones((3, 2), int)], [normal(2000, 16), normal(16)])
    moved = hoisted(loop.body, True)
    assert [node.op for node in moved.per_step] == ["slice", "take"]
    assert [node.op for node in moved.prelude.nodes] == ["softmax"]
    assert [node.op for node in hoisted(loop.body, False).per_step] == ["slice"]
    operands, axes = moved.operands(loop.operands, (0, 0))
    found = ops.loops.TIME_LOOP.reference(*operands, body=moved.body, axes=tuple(axes), reverse=False)
    np.testing.assert_allclose(found, ops.loops.TIME_LOOP.reference(*loop.operands, **loop.attrs), rtol=1e-6)
    assert hoisted(biquad().body, True) is None


def test_a_running_loss_moves_into_a_second_loop():
    def step(h, loss, x):
        h = ops.tanh(h + x)
        return h, loss + ops.mean(h * h), h

    loop = Loop.of(step, [normal(4, 3), normal()], [normal(5, 4, 3)])
    parts = sunk(loop.body)
    assert parts.late == (False, True, False) and parts.first.graph.outputs[-1].shape == (4, 1)
    assert independent_sizes(loop)[0] is None and independent_sizes(loop._replace(body=parts.first))[0] == 4
    assert sunk(Loop.of(lambda h, x: [h - ops.mean(h, 0) + x], [normal(4, 3)], [normal(5, 4, 3)]).body) is None


def test_masks_find_what_has_rows():
    assert masked(attention().body, True, False).places == {1: Place(0), 2: Place(0), 3: Place(0)}
    shared = Loop.of(lambda h, key: [h + (key[0] ^ key[1]).astype(h.dtype)], [normal(2, 3)], [np.ones((5, 2), "int32")])
    assert masked(shared.body, True, False).places == {}
    with pytest.raises(Unfusable, match="across the rows"):
        masked(Loop.of(lambda h, x: [h - ops.mean(x, 0)], [normal(4, 3)], [normal(5, 4, 3)]).body, True, False)


def test_a_large_state_is_replayed_and_a_small_one_is_saved():
    assert [state.is_replayed for state in delta_rule().sweep(backward=True).states] == [False, True]
    sweep = biquad().sweep(backward=True)
    assert not any(state.is_replayed for state in sweep.states)
    assert [(port.role, port.position) for port in sweep.ports if port.group == "saved"] == [(Role.READ, 0)]
    counts = [delta_rule().body.saved_types(steps, {})[0].shape[0] for steps in (1, 160, 10**4, 10**6)]
    assert counts == [1, 10, 64, 64]


def test_lanes_run_along_a_wide_state_and_else_along_the_rows():
    (tiling,) = tilings(selective_scan().sweep(), {}, 32)
    assert (tiling.lanes.size, tiling.width) == (72, 24)
    (tiling,) = tilings(biquad().sweep(), {}, 32)
    assert (tiling.lanes.size, tiling.width) == (19, 16)
    assert [tiling.width for tiling in tilings(attention().sweep(), {}, 64)] == [16, 1]


def test_products_without_a_state_and_the_weights_gradients_run_on_chunks():
    def step(h, x, w, u):
        return [ops.tanh(ops.sin(x) @ w + h @ u + ops.cos(x))]

    loop = Loop.of(step, [normal(8, 48)], [normal(2, 8, 48)], normal(2, 48, 48))
    assert [s.phase for s in phased(loop).statements if is_product(s)] == [Phase.BEFORE, Phase.STEP]
    assert sum(s.phase is Phase.BEFORE for s in phased(loop).statements) == 2
    assert [s.phase for s in phased(loop, True).statements if is_product(s)].count(Phase.AFTER) == 2


def test_the_delta_rule_takes_two_passes_over_its_state_and_stores_it_once():
    nests = [nest for nest in fused(phased(delta_rule())) if nest.phase is Phase.STEP and len(nest.axes) == 2]
    stored = [s.target.buffer for nest in nests for s in nest.statements if not s.reduced]
    assert len(nests) == 2
    assert [buffer.name[:5] for buffer in stored if buffer not in nests[1].private] == ["state"]


@pytest.mark.parametrize("machine", [AVX2, Machine(64, 32), Machine(16, 32)])
def test_a_product_fills_the_registers_with_sums(machine):
    sweep = attention(width=96).sweep()
    program = with_phases(*lower(sweep, tilings(sweep, {}, machine.vector_bytes)[0], False))
    nest = next(nest for nest in fused(program) if is_product(nest.statements[0]))
    chosen = blocking(nest, machine)
    sums = np.prod([count for axis, count in chosen.unrolls.items() if axis not in nest.statements[0].reduced])
    assert chosen.vector == LANE and 6 <= sums < machine.registers


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_buffers_that_live_together_do_not_overlap(name, backward):
    for schedule in scheduled(LOOPS[name](), backward):
        sizes = dict.fromkeys(("chunk", "size0", "size1"), 20)
        moved = {transfer.buffer for transfer in schedule.program.transfers}
        for nest, _ in schedule.nests:
            own = {x.buffer for s in nest.statements for x in (s.target, *s.loads)} | moved
            spans = sorted(
                substitute((schedule.offsets[x], schedule.offsets[x] + x.nbytes), sizes)
                for x in own & schedule.offsets.keys()
            )
            assert all(
                a[1] <= b[0] for a, b in zip(spans, [*spans[1:], [substitute(schedule.workspace, sizes)]], strict=True)
            )


def test_the_verifiers_find_what_they_are_for():
    a, b, along = Buffer("a", "float32", 4), Buffer("b", "float32", 4), Index.along("i")
    fill = Statement(Element(a, along), Number.of(0, "float32"), (("i", 4),), phase=Phase.STEP)
    shifted = Statement(Element(b, along), Element(a, along.times(-1, 3)), fill.axes, phase=Phase.STEP)
    verify_program(TileProgram([fill, shifted]))
    for statements, problem in [
        ([replace(fill, axes=(("i", 5),))], "outside its buffer"),
        ([replace(fill, axes=())], "not declared"),
        ([replace(fill, value=Number.of(0, "int32"))], "dtypes"),
        ([shifted], "before it is written"),
    ]:
        with pytest.raises(InvalidProgram, match=problem):
            verify_program(TileProgram(statements))
    with pytest.raises(InvalidProgram, match="races"):
        verify_nests([Nest(Phase.STEP, fill.axes, [fill, shifted])])
    assert len(fused(TileProgram([fill, shifted]))) == 2
    sweep = biquad().sweep()
    for broken in (replace(sweep, nodes=sweep.nodes[::-1]), replace(sweep, ports=sweep.ports[2:3])):
        with pytest.raises(InvalidProgram, match="not defined"):
            verify_sweep(broken)


def test_the_listing_shows_each_stage():
    text = explain(selective_scan().body)
    for part in (
        "Forward, one step",
        "resident, in tiles of 1 of 2, 24 of 72",
        "find the chunk's states again",
        "exp(",
    ):
        assert part in text
