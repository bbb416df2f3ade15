"""The built-in layers for `torch.jit.script`, which compiles these methods in place of `forward`."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from opforge.arrays.torch import portable
from opforge.arrays.torch.portable import Results


class Scriptable(torch.nn.RNNBase):
    __overloads__ = {"forward": ["_scripted", "_scripted_packed"]}  # noqa: RUF012
    _is_int8 = False
    if TYPE_CHECKING:
        _flat_weights: list[Any]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not cls.forward.__module__.startswith(("opforge.", "torch.nn.")):
            # A subclass's own `forward` must not be passed over.
            cls.__overloads__ = {}

    def __prepare_scriptable__(self) -> Self:
        """The compiled methods read `_flat_weights`, which an eager call does not keep up to date."""
        self._update_flat_weights()
        return self

    def _on_padded(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, lengths: Tensor | None, resets: Tensor | None
    ) -> Results:
        batched = x.dim() == 3
        if not batched:
            x = x.unsqueeze(1)
            h, c, resets = _one_row(h), _one_row(c), _one_row(resets)
        elif self.batch_first:
            x, resets = x.transpose(0, 1), None if resets is None else resets.transpose(0, 1)
        h, c = self._or_zeros(x, x.size(1), h, c)
        mode, weights, layers, dropout = self.mode, self._flat_weights, self.num_layers, self.dropout
        if lengths is None and resets is None:
            y, h, c = portable.on_full_rows(
                mode, x, h, c, weights, self.bias, self.training, layers, dropout, self.bidirectional
            )
        else:
            y, h, c = portable.on_ragged_rows(
                mode, x, lengths, resets, h, c, weights, self.bias, self.training, self._backwards(), layers, dropout
            )
        if not batched:
            y, h, c = y.squeeze(1), h.squeeze(1), c.squeeze(1)
        elif self.batch_first:
            y = y.transpose(0, 1).contiguous()
        return y, h, c

    def _backwards(self) -> list[bool]:
        return [False, True] if self.bidirectional else [False]

    def _on_packed(
        self, packed: PackedSequence, h: Tensor | None, c: Tensor | None
    ) -> tuple[PackedSequence, Tensor, Tensor]:
        x, batch_sizes, order, inverse = packed
        h, c = self._or_zeros(x, int(batch_sizes[0]), h, c)
        if order is not None:
            h, c = h.index_select(1, order), c.index_select(1, order)
        weights, layers, dropout = self._flat_weights, self.num_layers, self.dropout
        y, h, c = portable.on_packed_rows(
            self.mode, x, batch_sizes, h, c, weights, self.bias, self.training, layers, dropout, self.bidirectional
        )
        if inverse is not None:
            h, c = h.index_select(1, inverse), c.index_select(1, inverse)
        return PackedSequence(y, batch_sizes, order, inverse), h, c

    def _or_zeros(self, x: Tensor, rows: int, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        count = self.num_layers * (2 if self.bidirectional else 1)
        if h is None:
            h = x.new_zeros([count, rows, self.proj_size if self.proj_size > 0 else self.hidden_size])
        if c is None:
            c = x.new_zeros([count, rows, self.hidden_size])
        return h, c


def _one_row(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.unsqueeze(1)


class WithOneState(Scriptable):
    @torch.jit.export
    def _scripted(
        self, input: Tensor, hx: Tensor | None = None, lengths: Tensor | None = None, resets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y, h, _ = self._on_padded(input, hx, None, lengths, resets)
        return y, h

    @torch.jit.export
    def _scripted_packed(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]:
        y, h, _ = self._on_packed(input, hx, None)
        return y, h


class WithTwoStates(Scriptable):
    @torch.jit.export
    def _scripted(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, h, c = self._on_padded(input, None if hx is None else hx[0], None if hx is None else hx[1], lengths, resets)
        return y, (h, c)

    @torch.jit.export
    def _scripted_packed(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        y, h, c = self._on_packed(input, None if hx is None else hx[0], None if hx is None else hx[1])
        return y, (h, c)
