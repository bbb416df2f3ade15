"""GRU, LSTM and RNN. With their usual activations they become the built-in layers, and else cells of `variants`."""

from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.core.conditions import require_equal
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, require_rank
from opforge.ops.recurrent.built_in import GRU, LSTM, RNN
from opforge.ops.recurrent.signature import Operands, named, require_shape
from opforge.readers.onnx.site import Converter, Site
from opforge.readers.onnx.variants import Activation, Variant, run_variants

_LAYERS = {"GRU": GRU, "LSTM": LSTM, "RNN": RNN}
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
        if peepholes is not None and peepholes.constant is not None and not peepholes.constant.any():
            peepholes = None
        how: dict[str, Any] = {"seq_axis": seq_axis, "reverse": direction == "reverse"}
        options = _built_in_options(variants[0]) if peepholes is None and len(set(variants)) == 1 else None
        if options is None:
            y, *states = _other_cells(variants, operands, peepholes, how)
        else:
            y, *states = _LAYERS[kind].call(operands, **how, **options)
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


def _built_in_options(variant: Variant) -> dict[str, Any] | None:
    """None where the variant is none of the built-in cells."""
    names = tuple([activation.name for activation in variant.activations])
    if variant.clip is not None or variant.coupled or names not in (_USUAL[variant.kind], ("Relu",)):
        return None
    if variant.kind == "RNN":
        return {"activation": names[0].lower()}
    return {"reset_after": variant.reset_after} if variant.kind == "GRU" else {}


def _other_cells(
    variants: Sequence[Variant], operands: Operands, peepholes: Value | None, how: dict[str, Any]
) -> Sequence[Tensor]:
    layer, given = _LAYERS[variants[0].kind], named(operands.present, operands.given)
    rows, _, directions, (hidden, *_) = layer.sizes({name: x.type for name, x in given.items()}, how)
    zeros = ops.zeros((directions, rows, hidden), dtype=operands.x.dtype, like=operands.x)
    if peepholes is not None:
        require_shape("P", peepholes.type, (directions, 3 * hidden), "[D, 3*H] = ")
        given["P"] = peepholes
    states = layer.built_in.states
    return run_variants(variants, {**dict.fromkeys(states, zeros), **given}, states, **how)


CONVERTERS: dict[str, Converter] = {kind: _layer(kind) for kind in _USUAL}
