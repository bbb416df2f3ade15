"""Loops, branches and tensor arrays, built by hand and converted from Python as `paddle.jit.to_static` does."""

import paddle
from building import LEGACY, parameter
from paddle import nn
from paddle.jit.dy2static.program_translator import convert_to_static
from paddle.static.nn import cond, switch_case, while_loop
from paddle.tensor import array_length, array_read, array_write, create_array


def integer(value):
    return paddle.full([], value, "int64")


def running_sum(x):
    total = paddle.zeros_like(x[:, 0])
    for t in range(paddle.shape(x)[1]):
        total = paddle.tanh(total + x[:, t])
    return total


def appended(x):
    found, h = [], x[:, 0]
    for t in range(1, paddle.shape(x)[1]):
        h = h * 0.5 + x[:, t]
        found.append(h)
    return paddle.stack(found, 1), paddle.concat(found, 1), found[-1]


def halved(x):
    count = paddle.zeros([1], "int32")
    while paddle.abs(x).max() > 0.3:
        x, count = x / 2, count + 1
    return x, count


def with_break(x):
    total = paddle.zeros([3])
    for t in range(paddle.shape(x)[1]):
        if paddle.abs(total).sum() > 5:
            break
        total = total + x[0, t]
    return total


def defined_inside(x):
    for t in range(paddle.shape(x)[1]):
        last = x[:, t] * 2
    return last


def nested(x):
    total = paddle.zeros([3])
    for b in range(paddle.shape(x)[0]):
        for t in range(paddle.shape(x)[1]):
            total = total * 0.9 + x[b, t]
    return total


def filtered(x):
    kept = [x[0, 0]]
    for t in range(paddle.shape(x)[1]):
        if x[0, t].sum() > 0:
            kept.append(x[0, t])
    return paddle.stack(kept)


def stored(x):
    y = paddle.zeros_like(x)
    for t in range(paddle.shape(x)[1]):
        y = paddle.static.setitem(y, (slice(None), t), x[:, t] * 2 + y[:, t - 1])
    return y


def greedy(table, first):
    tokens = first
    while paddle.shape(tokens)[1] < 6 and (tokens[:, -1] != 0).any():
        scores = nn.functional.embedding(tokens, table).sum(1)
        tokens = paddle.concat([tokens, scores.argmax(-1, keepdim=True)], 1)
    return tokens


def first_large(x):
    for t in range(paddle.shape(x)[1]):
        if x[0, t].max() > 2:
            return x[:, t]
    return x[:, 0] * 0


def one_sided(x):
    if paddle.shape(x)[0] > 2:
        best = x.argmax(1)
    y = x[:, 0]
    if paddle.shape(x)[0] > 2:
        y = y + best.astype("float32")
    return y


def cut(x):
    if paddle.shape(x)[1] > 4:
        x = x[:, :2]
    return x


def early_return(x):
    if paddle.shape(x)[0] > 2:
        return x * 2
    return x - 1


def three_ways(x):
    if paddle.shape(x)[0] > 5:
        y = x + 1
    elif paddle.shape(x)[0] > 2:
        y = x[:, 1:]
    else:
        y = -x
    return y


def each(name, results):
    results = results if isinstance(results, (tuple, list)) else [results]
    return [(f"{name} {position}", result) for position, result in enumerate(paddle.utils.flatten(results))]


def loops(data):
    x = data("B", "T", 3)
    for function in (running_sum, appended, halved, with_break, defined_inside, nested, filtered, stored):
        # A legacy loop changes the type of what it is given, and its value.
        yield from each(function.__name__, convert_to_static(function)(x + 0))
    yield "greedy", convert_to_static(greedy)(parameter(7, 7), data("B", 1, dtype="int64", low=1, high=7) + 0)
    steps = data(1, dtype="int64", values=[[0], [3]])
    yield "no steps, or some", while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, y * 2), [integer(0), x + 0])[1]
    yield (
        "swapped",
        while_loop(lambda i, a, b: i < steps, lambda i, a, b: (i + 1, b + 0, a + b), [integer(0), x + 0, -x])[1],
    )


def static_rnn(x, h, reverse):
    """The operator of Fluid's `StaticRNN`, which `nn.RNN` wrote before it wrote `while`."""
    program, weight = paddle.static.default_main_program(), parameter(3, 3)
    block = program._create_block()
    step = block.create_var(name=x.name, dtype=x.dtype, shape=x.shape[1:])
    before = block.create_var(name=paddle.utils.unique_name.generate("before"), dtype=h.dtype, shape=h.shape)
    after = paddle.assign(paddle.tanh(step + before @ weight))
    shown = after * 2
    program._rollback()
    outer = program.current_block()
    y = outer.create_var(name=shown.name, dtype=x.dtype, shape=x.shape)
    scopes = outer.create_var(type=paddle.base.core.VarDesc.VarType.STEP_SCOPES)
    outer.append_op(
        type="recurrent",
        inputs={"inputs": [x], "initial_states": [h], "parameters": [weight]},
        outputs={"outputs": [y], "step_scopes": [scopes]},
        attrs={
            "has_states": True,
            "ex_states": [before.name],
            "states": [after.name],
            "sub_block": block,
            "reverse": reverse,
        },
    )
    return y


def cell_loops(data):
    x, lengths = data("B", "T", 3), data("B", dtype="int64", values=[[5, 2], [1, 4, 3]])
    yield from each("LSTM", nn.RNN(nn.LSTMCell(3, 4))(x))
    yield from each("GRU, backwards", nn.RNN(nn.GRUCell(3, 4), is_reverse=True)(x, sequence_length=lengths))
    if LEGACY:
        steps, h = data("T", "B", 3), data("B", 3)
        yield "StaticRNN", static_rnn(steps, h, False)
        yield "StaticRNN, backwards", static_rnn(steps, h, True)


def branches(data):
    x = data("B", "T", 3)
    # PIR cannot leave a variable undefined in one branch.
    for function in (cut, early_return, three_ways, *[one_sided, first_large] * LEGACY):
        yield function.__name__, convert_to_static(function)(x)
    flag = data(1, dtype="bool", values=[[True], [False]])
    yield from each("two results", cond(flag, lambda: (x + 1, x.sum()), lambda: (x * 2, x.mean())))
    index = data(1, dtype="int32", values=[[2], [7]])
    yield "switch", switch_case(index, {1: lambda: x, 2: lambda: x * x}, default=lambda: -x)
    far = data(1, dtype="int64", values=[[1], [99]])
    yield "guarded", cond(far < 2, lambda: paddle.gather(x, far), lambda: x[:1] * 0)


def arrays(data):
    x, y = data("B", 3), data("T", 3)
    index = data(1, dtype="int64", values=[[1], [0]])

    def of(*elements):
        array = create_array("float32")
        for position, element in enumerate(elements):
            array_write(element, integer(position), array)
        return array

    def joined(array, axis, stack):
        return paddle.tensor.manipulation.tensor_array_to_tensor(array, axis, stack)

    yield "length", array_length(of(x, y))
    yield "read", array_read(of(x, y), integer(1))
    yield "read by data", array_read(of(x, -x), index)
    if LEGACY:
        yield "unequal", joined(of(x, y), 0, False)[0]
    yield from each("with sizes", joined(of(x, -x), 1, False)[: 1 if LEGACY else 2])
    yield "sliced", joined(of(x, -x, x * 2)[1:], 0, True)[0]
    if not LEGACY:
        shorter = of(x, -x, x * 2)
        yield "popped", shorter.pop(1)
        yield "after the pop", joined(shorter, 0, True)[0]
    yield "stacked", joined(of(x, x * 2), 2, True)[0]
    changed = of(x, x * 2)
    array_write(-x, index, changed)
    yield "written by data", joined(changed, 1, False)[0]

    def fibonacci(i, array):
        array_write(array_read(array, i - 1) + array_read(array, i - 2), i, array)
        return i + 1, array

    count = paddle.shape(y)[0].astype("int64")
    yield "two back", joined(while_loop(lambda i, _: i < count, fibonacci, [integer(2), of(x, x + 1)])[1], 0, True)[0]

    def twice(i, array):
        array_write(x * i.astype("float32"), array_length(array), array)
        array_write(-x, array_length(array), array)
        return i + 1, array

    yield "two a step", joined(while_loop(lambda i, _: i < count, twice, [integer(0), of(x)])[1], 0, False)[0]

    def again(i, array):
        array_write(array_read(array, integer(0)) * 2, integer(0), array)
        return i + 1, array

    yield "overwritten", joined(while_loop(lambda i, _: i < count, again, [integer(0), of(x, x)])[1], 0, True)[0]
