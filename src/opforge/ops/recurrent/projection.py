"""An LSTM with a projection as a plain LSTM and one product, for runtimes whose own node has none.

The projected state is `h = w_hr @ m`, where `m` is a plain LSTM's output. So `w_hh @ h` is `(w_hh @ w_hr) @ m`, and the
projection can wait until all steps are done. Only `h0` has no `m`: it enters as more input features of the first step.
"""

from opforge import ops
from opforge.core.types import Tensor, known_shape
from opforge.ops.lengths import bounded_lengths
from opforge.ops.recurrent.cell import States
from opforge.ops.recurrent.signature import Operands, direction_count


def as_plain_lstm(operands: Operands, w_hr: Tensor, *, seq_axis: int, reverse: bool) -> States:
    x, lengths, w_ih, w_hh, b_ih, b_hh, h0, c0 = operands
    directions, shape = direction_count("lstm", w_hr), known_shape("lstm", x)
    if h0 is not None:
        steps, rows = shape[seq_axis], shape[1 - seq_axis]
        ends = ops.full((rows,), steps, like=x) if lengths is None else bounded_lengths("lstm", lengths, steps, x)
        step = ops.expand_dims(ops.arange(steps, like=x), (1 - seq_axis, 2))
        starts = [ops.expand_dims(ends - 1, (seq_axis, 2)) if reverse or d else 0 for d in range(directions)]
        first = [
            ops.where(ops.equal(step, starts[d]), ops.expand_dims(ops.gather(h0, d), seq_axis), 0)
            for d in range(directions)
        ]
        direction = ops.expand_dims(ops.arange(directions, like=x), (1, 2))
        x = ops.concat([x, *first], 2)
        w_ih = ops.concat([w_ih, *[ops.where(ops.equal(direction, d), w_hh, 0) for d in range(directions)]], 2)
    m, last, c = ops.lstm(
        x, lengths, w_ih, ops.matmul(w_hh, w_hr), b_ih, b_hh, None, c0, seq_axis=seq_axis, reverse=reverse
    )
    projections = ops.matrix_transpose(w_hr)
    y = ops.concat(
        [ops.matmul(part, ops.gather(projections, d)) for d, part in enumerate(ops.split(m, directions, 2))], 2
    )
    h = ops.matmul(last, projections)
    return y, h if h0 is None else ops.where(ops.expand_dims(ops.greater(ends, 0), 1), h, h0), c
