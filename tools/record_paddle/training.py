"""The recurrent programs, and those with gradient operators."""

import paddle
import paddle.nn.functional as F
from building import LEGACY, RELEASE, raw
from paddle import nn


def recurrent_layers(data, gru_state=1):
    """Each layer's results by case, and everything that they can be differentiated for."""
    lengths = data("B", dtype="int32", values=[[5, 2], [1, 4, 3]])
    for case, layer, padded in (
        ("gru", nn.GRU(3, 2), False),
        ("stacked bidirectional gru", nn.GRU(3, 2, 2, "bidirect"), True),
        ("lstm", nn.LSTM(3, 2), True),
        ("stacked bidirectional lstm", nn.LSTM(3, 2, 2, "bidirect"), True),
        ("stacked bidirectional tanh", nn.SimpleRNN(3, 2, 2, "bidirect"), True),
    ):
        x = data("B", "T", 3, low=-1, high=1)
        count = layer.num_layers * layer.num_directions
        size = gru_state if case == "stacked bidirectional gru" else 1
        initial = [data(count, "B", 2, low=-size, high=size) for _ in range(layer.state_components)]
        y, final = layer(x, initial if len(initial) > 1 else initial[0], lengths if padded else None)
        results = [y, *final] if len(initial) > 1 else [y, final]
        yield case, results, [x, *initial, layer.weight_hh_l0, layer.bias_ih_l0]


def recurrent(data):
    for case, results, _ in recurrent_layers(data):
        yield from ((f"{case}, result {position}", result) for position, result in enumerate(results))
    layer = nn.LSTM(3, 2, 2, time_major=True, dropout=0.5)
    layer.eval()
    yield "time-major lstm with dropout off", layer(data("T", "B", 3))[0]
    lengths = data("B", dtype="int32", values=[[4, 2], [1, 4, 3]])
    y, h = nn.SimpleRNN(3, 2, 1, "bidirect", activation="relu")(data("B", 4, 3), None, lengths)
    yield from (("relu", y), ("relu, state", h))
    yield "relu over unknown steps", nn.SimpleRNN(3, 2, activation="relu")(data("B", "T", 3))[0]


def differentiated(cases):
    """Gradients of one loss, in which every element of every result has its own weight."""
    cases = list(cases)
    loss = paddle.add_n([paddle.sum(paddle.sin(y + 1.0)) for _, results, _ in cases for y in results])
    sources = {f"{case}, gradient {position}": x for case, _, xs in cases for position, x in enumerate(xs)}
    differentiate = paddle.static.gradients if LEGACY else paddle.autograd.ir_backward.grad
    return zip(sources, differentiate(loss, list(sources.values())), strict=True)


def recurrent_gradients(data):
    # From any other state, Paddle's gradient of a padded bidirectional GRU disagrees with its own finite differences.
    return differentiated(recurrent_layers(data, gru_state=0))


def gradients(data):
    def case(name, function, *shapes, low=-2):
        xs = [data(*shape, low=low, high=2) for shape in shapes]
        return name, [function(*xs)], xs

    def cases():
        row, cube = ("B", 3), ("B", 2, 3)
        ids, picks = data("B", 2, 1, dtype="int64", low=0, high=3), data(4, dtype="int64", low=0, high=3)
        for name in ("add", "subtract", "multiply", "divide", "pow"):
            yield case(name, getattr(paddle, name), cube, (2, 1), low=0.5)
        for name in ["abs", "cos", "erf", "exp", "sin", "square", "tanh"]:
            yield case(name, getattr(paddle, name), row)
        for name in ("log", "reciprocal", "rsqrt", "sqrt"):
            yield case(name, getattr(paddle, name), row, low=0.5)
        for name in [
            "elu",
            "gelu",
            "leaky_relu",
            "log_softmax",
            "relu",
            "sigmoid",
            "silu",
            "softmax",
            "softplus",
            "swish",
        ]:
            yield case(name, getattr(F, name), row)
        for name, function in {
            "power": lambda x: paddle.pow(x, 3.0),
            "scale": lambda x: x * 2.0 + 1.0,
            "sum": lambda x: x.sum([0, 2]),
            "mean": lambda x: x.mean(1, keepdim=True),
            "reshape": lambda x: x.reshape([-1, 2]) * x.reshape([0, -1]).mean(),
            "transpose": lambda x: x.transpose([1, 2, 0]),
            "flatten": lambda x: x.flatten(0, 1),
            "unsqueeze and squeeze": lambda x: x.unsqueeze([0, 2]).squeeze(2),
            "flip": lambda x: x.flip(2) * x,
            "slice": lambda x: x[:, 1, 1:],
            "split": lambda x: paddle.multiply(*paddle.split(x, 2, 1)),
            "expand": lambda x: x.expand([2, -1, -1, -1]),
            "tile": lambda x: x.tile([1, 2, 1]),
            "index_select": lambda x: paddle.index_select(x, picks, 2),
            "cross entropy": lambda x: F.softmax_with_cross_entropy(x, ids, ignore_index=1),
        }.items():
            yield case(name, function, cube)
        # Paddle 2.6 gets the gradient of gather wrong on other axes.
        yield case("gather", lambda x: paddle.gather(x, picks), (3, 2))
        yield case("bmm", paddle.bmm, cube, ("B", 3, 2))
        yield case("concat", lambda a, b: paddle.concat([a, b], 1), row, ("B", 2))
        yield case("stack", lambda a, b: paddle.stack([a, b], 1), row, row)
        yield case("where", lambda a, b: paddle.where(a > b, a, b), row, row)
        yield case("cross", lambda a, b: paddle.cross(a, b, axis=1), row, row)
        yield case("matmul", lambda a, b: paddle.matmul(a, b, True, True), cube, (4, 2))
        yield case("linear", F.linear, cube, (3, 2), (2,))
        yield case("embedding", lambda table: F.embedding(ids, table, padding_idx=0), (3, 2))
        yield case("layer_norm", lambda x, w, b: F.layer_norm(x, 3, w, b), cube, (3,), (3,))
        if LEGACY:
            yield case("axis", lambda a, b: raw("elementwise_mul", {"X": a, "Y": b}, axis=1), cube, (2,))
            yield case("matmul v1", lambda a, b: raw("matmul", {"X": a, "Y": b}, alpha=0.5), cube, (3, 2))
            yield case("mul", lambda a, b: raw("mul", {"X": a, "Y": b}), cube, (6, 2))
            yield case("mean v1", lambda x: raw("mean", {"X": x}), cube)
            yield case("lookup_table", lambda table: raw("lookup_table", {"Ids": ids, "W": table}), (3, 2))
            yield case("flatten2", lambda x: raw("flatten2", {"X": x}, extra=["XShape"], axis=2), cube)
            yield case("transpose v1", lambda x: raw("transpose", {"X": x}, axis=[2, 0, 1]), cube)
        else:
            yield case("mean_all", paddle._C_ops.mean_all, cube)
        if not LEGACY and RELEASE >= (3, 3):
            yield case("linear_v2", lambda *xs: paddle._C_ops.linear_v2(*xs, False), cube, (3, 2), (2,))

    return differentiated(cases())
