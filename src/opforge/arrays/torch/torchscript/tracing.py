"""Operators under TorchScript's tracer, as PyTorch's own operators on sizes that stay variable."""

import linecache
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import modes, native, portable
from opforge.arrays.torch.torchscript.sizes import as_sizes, as_tensors
from opforge.core.errors import ArgumentError
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.types import TensorType
from opforge.ops.loops.bodies import LoopBody
from opforge.ops.loops.timed import TIME_LOOP
from opforge.ops.recurrent.built_in import BuiltInLayer
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import Named, named
from opforge.ops.slicing import slice_span


def run(op: Operator, tensors: Sequence[Tensor], attrs: Attrs, result: TensorType, device: torch.device) -> Any:
    """The operator's result, or NotImplemented where its decomposition serves."""
    if isinstance(op, LayerOperator):
        return _layer(op, named(tensors, attrs["given"]), attrs) if op.role == "forward" else NotImplemented
    if op is TIME_LOOP:
        return _time_loop(tensors, **attrs)
    if op.key == "reshape_dynamic":
        return _reshape_dynamic(tensors[0], tensors[1], attrs["allowzero"])
    if op.key == "bound_lengths":
        return portable.checked_lengths(tensors[0], as_tensors(attrs["steps"]))
    if op.key == "slice":
        return _slice(tensors[0], **attrs)
    if not native.covers(op):
        return NotImplemented
    attrs = {name: as_tensors(attr) for name, attr in attrs.items()}
    return native.run(op, tensors, attrs, SimpleNamespace(dtype=result.dtype, shape=as_tensors(result.shape)), device)


def _slice(x: Tensor, start: Any, stop: Any, step: int, axis: int) -> Tensor:
    first, count = as_tensors(slice_span(as_sizes(x.size(axis)), start, stop, step))
    if step == 1:
        return x.narrow(axis, first, count)
    return x.index_select(axis, torch.arange(count, device=x.device) * max(-(2**31), min(step, 2**31)) + first)


def _reshape_dynamic(x: Tensor, shape: Tensor, allowzero: bool) -> Tensor:
    sizes = list(shape.long().unbind())
    for axis in range(0 if allowzero else min(len(sizes), x.ndim)):
        sizes[axis] = sizes[axis] + (sizes[axis] == 0).long() * x.size(axis)
    return x.reshape(sizes)  # type: ignore[arg-type]


def _layer(op: LayerOperator, operands: Named, attrs: Attrs) -> tuple[Tensor, ...]:
    with modes.unseen_by_jit():
        cell = op.layer.cell(operands, attrs)
        directions = len(operands[(*cell.weights, *cell.states)[0]])
    x, lengths, resets = operands["x"], operands.get("lengths"), operands.get("resets")
    if attrs["seq_axis"]:
        x, resets = x.transpose(0, 1), None if resets is None else resets.transpose(0, 1)
    states = [
        operands[name] if name in operands else x.new_zeros(directions, x.size(1), _width(cell, position))
        for position, name in enumerate(cell.states, 1)
    ]
    backwards = [attrs["reverse"], True][:directions]
    if isinstance(op.layer, BuiltInLayer) and attrs.get("reset_after", True):
        mode = f"RNN_{attrs['activation'].upper()}" if "activation" in attrs else op.name.upper()
        y, *finals = _built_in(mode, x, lengths, resets, states, operands, backwards)[: 1 + len(states)]
    else:
        y, *finals = _any_cell(cell, x, lengths, resets, states, [operands[name] for name in cell.weights], backwards)
    return y.transpose(0, 1).contiguous() if attrs["seq_axis"] else y, *finals


def _width(cell: Cell, position: int) -> int:
    return int(cell.graph.inputs[position].shape[1])  # type: ignore[index]


def _built_in(
    mode: str, x: Tensor, lengths: Any, resets: Any, states: list[Tensor], operands: Named, backwards: list[bool]
) -> tuple[Tensor, ...]:
    given = [operands[name] for name in ("b_ih", "b_hh") if name in operands]
    biases = [operands.get(name, torch.zeros_like(given[0])) for name in ("b_ih", "b_hh")] if given else []
    stacked = [operands["w_ih"], operands["w_hh"], *biases, *[operands[name] for name in ("w_hr",) if name in operands]]
    weights, h, c = [weight[d] for d in range(len(backwards)) for weight in stacked], states[0], states[-1]
    options = weights, bool(given), x.is_cuda and modes.wants_gradient([x, h, c, *weights])
    if lengths is not None or resets is not None or backwards[0]:
        return portable.on_ragged_rows(mode, x, lengths, resets, h, c, *options, backwards)
    steps, rows = x.size(0), x.size(1)
    x, *wide = (portable.filled(tensor, 1) for tensor in (portable.filled(x, 0), h, c))
    y, *finals = portable.on_full_rows(mode, x, wide[0], wide[1], *options, bidirectional=len(backwards) == 2)
    ran: Any = steps > 0
    return y[:steps, :rows], *[torch.where(ran, new[:, :rows], old) for new, old in zip(finals, (h, c), strict=True)]


def _any_cell(
    cell: Cell, x: Tensor, lengths: Any, resets: Any, states: list[Tensor], weights: list[Tensor], backwards: list[bool]
) -> list[Tensor]:
    """A scripted loop around a traced step. It carries `y` and the states side by side, in one tensor."""
    _require_script("cell")
    steps, rows, real = x.size(0), x.size(1), portable.checked_steps(x, lengths)
    marks = real & (~real if resets is None else resets)
    x, real, marks = (portable.filled(portable.filled(tensor, 0), 1) for tensor in (x, real, marks))
    state, widths = portable.filled(torch.cat(states, 2), 1), [_width(cell, 1 + k) for k in range(len(states))]
    # Padded rows compute on the start of a real one: a NaN made from zeros would reach the weights' gradients.
    lender, shown = real[0].long().argmax(0, keepdim=True), real.unsqueeze(2)
    x = torch.where(shown, x, x[0].masked_fill(~shown[0], 0).index_select(0, lender))
    idle = state.masked_fill(~shown[0], 0).index_select(1, lender)
    outputs, finals = [], []
    for d, is_backwards in enumerate(backwards):
        own_x, own_marks, own = x, marks, [weight[d] for weight in weights]
        if is_backwards:
            later = torch.cat([marks[1:], torch.zeros_like(marks[:1])])
            own_x, own_marks = portable.reversed_rows(x, real), portable.reversed_rows(later, real)
        arguments = own_x, shown, own_marks.unsqueeze(2), state[d], [idle[d], *own]
        y, final = _loop(cell, widths, *arguments)(*arguments)
        outputs.append(portable.reversed_rows(y, real) if is_backwards else y)
        finals.append(final)
    return [torch.cat(outputs, 2)[:steps, :rows], *torch.split(torch.stack(finals)[:, :rows], widths, 2)]


def _loop(
    cell: Cell, widths: list[int], x: Tensor, real: Tensor, marks: Tensor, state: Tensor, weights: list[Tensor]
) -> Callable[..., tuple[Tensor, Tensor]]:
    """The first of `weights` is the state that padded rows compute on."""

    def step(x: Tensor, real: Tensor, mark: Tensor, state: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        given = torch.where(real, state.masked_fill(mark, 0), weights[0])
        y, *new = replay(cell.graph, [x, *torch.split(given, widths, 1), *weights[1:]])
        return y.masked_fill(~real, 0), torch.where(real, torch.cat(new, 1), state)

    with modes.unseen_by_jit():
        example = *[v.new_zeros(2, v.shape[-1]) for v in (x, real, marks, state)], [w.detach() for w in weights]
        traced = torch.jit.trace(step, example, check_trace=False)  # type: ignore[no-untyped-call]

        def loop(x: Tensor, real: Tensor, marks: Tensor, state: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
            outputs: list[Tensor] = []
            for t in range(x.size(0)):
                y, state = traced(x[t], real[t], marks[t], state, weights)
                outputs.append(y)
            return torch.stack(outputs), state

        scripted: Callable[..., tuple[Tensor, Tensor]] = torch.jit.script(loop)
    return scripted


def _time_loop(operands: Sequence[Tensor], body: LoopBody, axes: Sequence[int], reverse: bool) -> tuple[Tensor, ...]:
    _require_script("loop")
    states, sequences, constants = map(list, body.grouped(operands))
    xs = [x.movedim(axis % x.ndim, 0) for x, axis in zip(sequences, axes, strict=False)]
    steps: Any = xs[0].size(0)
    # Only a step tells the shapes of the outputs, so a loop of none runs one on zeros.
    xs = [portable.filled(x.flip(0) if reverse else x, 0) for x in xs]
    finals, ys = _scripted_steps(body, states, xs, constants)
    ys = [y[:steps].flip(0) if reverse else y[:steps] for y in ys]
    return (
        *[torch.where(steps > 0, new, old) for new, old in zip(finals, states, strict=True)],
        *[y.movedim(0, axis % y.ndim) for y, axis in zip(ys, axes[body.sequences :], strict=True)],
    )


def _scripted_steps(body: LoopBody, states: list[Tensor], xs: list[Tensor], constants: list[Tensor]) -> Any:
    """The final states and the stacked outputs. Each has a variable of its own, since ONNX carries no nested lists."""

    def step(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(replay(body.graph, inputs))

    counts = len(states), len(xs), len(constants), len(body.graph.outputs) - len(states)
    h, x, c, y = ([f"{letter}{k}" for k in range(count)] for letter, count in zip("hxcy", counts, strict=True))
    lines = [
        f"def loop({', '.join(h + x + c)}):",
        *_checks_of_sizes(body, [*h, *x, *c]),
        *[f"    {name}s: list[Tensor] = []" for name in y],
        "    for t in range(x0.size(0)):",
        f"        {', '.join(h + y)}, = step({', '.join([*h, *[f'{name}[t]' for name in x], *c])})",
        *[f"        {name}s.append({name})" for name in y],
        f"    return ({', '.join([*h, *[f'torch.stack({name}s)' for name in y]])},)",
    ]
    with modes.unseen_by_jit():
        example = [v.detach().requires_grad_(v.requires_grad) for v in (*states, *[x[0] for x in xs], *constants)]
        traced = torch.jit.trace(step, tuple(example), check_trace=False)  # type: ignore[no-untyped-call]
        loop = _scripted([f"{line}\n" for line in lines], traced)
    results = loop(*states, *xs, *constants)
    return results[: len(states)], results[len(states) :]


def _checks_of_sizes(body: LoopBody, names: Sequence[str]) -> list[str]:
    """A fixed size may be written into the step, where another would give an obscure error or a wrong mean."""
    lines = []
    for position, (name, x) in enumerate(zip(names, body.graph.inputs, strict=True)):
        steps = int(body.states <= position < body.states + body.sequences)
        sizes = enumerate(x.shape or (), steps)
        if tests := " and ".join(f"{name}.size({axis}) == {size}" for axis, size in sizes if isinstance(size, int)):
            shape = ", ".join(str(size) if isinstance(size, int) else "any" for size in x.shape or ())
            problem = f"scan: this trace is for a step with an input of shape [{shape}], but got "
            remedy = "; trace it again at the new sizes, or use torch.export with dynamic shapes"
            lines.append(f"    assert {tests}, {problem!r} + str({name}.size()[{steps}:]) + {remedy!r}")
    return lines


def _scripted(lines: list[str], step: Any) -> Any:
    """The function `loop` that these lines define. TorchScript reads a function's source, so it must be found."""
    source = "".join(lines)
    file, names = f"<loop {hash(source):x}>", {"__name__": __name__, "step": step, "torch": torch, "Tensor": Tensor}
    linecache.cache[file] = len(source), None, lines, file
    exec(compile(source, file, "exec"), names)
    return torch.jit.script(names["loop"])


def _require_script(subject: str) -> None:
    if not hasattr(torch.jit, "script"):
        raise ArgumentError(
            f"tracing this {subject} needs torch.jit.script, which PyTorch {torch.__version__} lacks; "
            "call torch.onnx.export without dynamo=False"
        )
