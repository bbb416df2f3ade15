"""An LSTM with `proj_size`, as a plain LSTM and one product, so that it keeps the kernels and dynamic shapes.

The projected state is `h = w_hr @ m`, where `m` is a plain LSTM's output. So `w_hh @ h` is `(w_hh @ w_hr) @ m`, and the
projection can wait until all steps are done. Only `h0` has no `m`: it enters as more input features of the first step.
"""

from typing import Any

import torch
from torch import Tensor

from opforge import ops


def projected_lstm(
    x: Tensor, lengths: Any, weights: list[Any], w_hr: Tensor, states: list[Any], seq_axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`of.lstm` for `w_ih`, `w_hh`, `b_ih` and `b_hh` in `weights`, with the projection `w_hr` of [D, P, H]."""
    (w_ih, w_hh, b_ih, b_hh), (h0, c0) = weights, states
    directions, steps = w_hr.shape[0], x.shape[seq_axis]
    if h0 is not None:
        step = torch.arange(steps, device=x.device).unsqueeze(1 - seq_axis).expand(x.shape[:2]).unsqueeze(2)
        # Reversal marks each row's last step, and checks the lengths on the way.
        mirrored = step.flip(seq_axis) if lengths is None else _reversed(step, lengths, seq_axis)
        starts = [step == 0, mirrored == 0]
        x = torch.cat([x, *[torch.where(starts[d], h0[d].unsqueeze(seq_axis), 0) for d in range(directions)]], 2)
        direction = torch.arange(directions, device=x.device).reshape(-1, 1, 1)
        w_ih = torch.cat([w_ih, *[torch.where(direction == d, w_hh, 0) for d in range(directions)]], 2)
    m, last, c = ops.lstm(x, lengths, w_ih, ops.matmul(w_hh, w_hr), b_ih, b_hh, None, c0, seq_axis=seq_axis)
    parts = m.chunk(directions, 2)
    y = torch.cat([ops.matmul(parts[d], w_hr[d].mT) for d in range(directions)], 2)
    h = ops.matmul(last, w_hr.mT)
    if h0 is not None and lengths is not None:
        h = torch.where(torch.as_tensor(lengths, device=x.device).reshape(-1, 1) != 0, h, h0)
    elif h0 is not None and steps == 0:
        h = h0.clone()
    return y, h, c


def _reversed(x: Tensor, lengths: Any, seq_axis: int) -> Any:
    return ops.reverse_sequence(x, lengths, seq_axis=seq_axis, batch_axis=1 - seq_axis)
