"""GRU, LSTM and RNN. With their usual activations they become the fused layers; `stepwise` runs the other variants."""

from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.core.conditions import require_equal
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, require_rank
from opforge.ops.recurrent.signature import Operands
from opforge.ops.recurrent.simple import tanh_as_gru
from opforge.readers.onnx.site import Converter, Site
from opforge.readers.onnx.stepwise import Activation, Variant, run_stepwise

_USUAL = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}
# The defaults of alpha, then beta, for each activation. They are those of the operators with the same names.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
}
# Where our gates stand among ONNX's (update, reset, new) and (input, output, forget, cell).
_GATE_ORDER = {"GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1), "RNN": (0,)}


def _layer(kind: str) -> Converter:
    def convert(
        site: Site,
        x: Value,
        w: Value,
        r: Value,
        b: Value | None,
        lengths: Value | None,
        h0: Value | None,
        c0: Value | None = None,
        peepholes: Value | None = None,
    ) -> list[Tensor]:
        direction = site.attrs.choice("direction", "forward", "reverse", "bidirectional")
        count, seq_axis = 2 if direction == "bidirectional" else 1, site.attrs.choice("layout", 0, 1)
        held, _, hidden = require_rank("R", r.type, 3)
        require_equal(held, count, lambda: f"direction={direction} needs weights for {count} direction(s)")
        require_equal(site.attrs.get("hidden_size", hidden), hidden, lambda: f"hidden_size does not match R, {r.type}")
        parameters = (w, r, *((None, None) if b is None else ops.split(b, 2, 1)))
        operands = Operands(
            x,
            lengths,
            *[None if part is None else _in_our_order(part, _GATE_ORDER[kind]) for part in parameters],
            *[_swap_if(seq_axis, state) for state in (h0, c0)],
        )
        variants = _variants(site, kind, count)
        usual = Variant(kind, tuple([Activation(name) for name in _USUAL[kind]]), reset_after=variants[0].reset_after)
        if peepholes is not None and peepholes.constant is not None and not peepholes.constant.any():
            peepholes = None
        how: dict[str, Any] = {"seq_axis": seq_axis, "reverse": direction == "reverse"}
        if peepholes is None and all(variant == usual for variant in variants):
            y, *states = _fused(usual, operands, how)
        else:
            y, *states = run_stepwise(variants, operands, peepholes, **how)
        y = ops.reshape(y, (*y.shape[:2], count, hidden), allowzero=True)
        return [y if seq_axis else ops.transpose(y, (0, 2, 1, 3)), *[_swap_if(seq_axis, state) for state in states]]

    return convert


def _in_our_order(parameter: Value, order: Sequence[int]) -> Tensor:
    gates = ops.split(parameter, len(order), 1)
    return ops.concat([gates[position] for position in order], 1)


def _swap_if(batch_major: int, state: Tensor) -> Tensor:
    return ops.transpose(state, (1, 0, 2)) if batch_major and state is not None else state


def _variants(site: Site, kind: str, count: int) -> list[Variant]:
    """The cell of each direction."""
    each = len(_USUAL[kind])
    names = site.attrs.get("activations") or _USUAL[kind] * count
    # RNN's default lists two activations even for one direction.
    if len(names) not in (each * count, each * 2):
        raise ModelError(f"activations must have {each * count} entries, got {names}")
    spellings = {name.lower(): name for name in _PARAMETERS}
    supplies = [iter(site.attrs.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    activations = []
    for written in names:
        name = spellings.get(written.lower())
        if name is None:
            raise ModelError(f"the activation {written!r} is not supported")
        parameters = [next(supply, default) for supply, default in zip(supplies, _PARAMETERS[name], strict=False)]
        activations.append(Activation(name, tuple(parameters)))
    clip = site.attrs.get("clip")
    if clip is not None and not clip > 0:
        raise ModelError(f"clip must be positive, got {clip}")
    flags = bool(site.attrs.get("linear_before_reset")), bool(site.attrs.get("input_forget"))
    return [Variant(kind, tuple(activations[d * each : (d + 1) * each]), clip, *flags) for d in range(count)]


def _fused(variant: Variant, operands: Operands, how: dict[str, Any]) -> Sequence[Tensor]:
    if variant.kind == "LSTM":
        return ops.lstm(*operands, **how)
    if variant.kind == "GRU":
        return ops.gru(*operands[:-1], reset_after=variant.reset_after, **how)
    return ops.gru(*tanh_as_gru(operands)[:-1], **how)


CONVERTERS: dict[str, Converter] = {kind: _layer(kind) for kind in _USUAL}
