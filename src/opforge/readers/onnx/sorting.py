"""Sorting, searching and Einstein summation."""

from collections.abc import Sequence

from opforge import ops
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.searching import coordinates_of
from opforge.readers.onnx.site import Converter, Site, plain, sizes


def _top_k(site: Site, x: Value, k: Value | None = None) -> Sequence[Tensor]:
    # An unsorted result may be in any order.
    site.attrs.ignore("sorted")
    (count,) = [site.attrs["k"]] if k is None else sizes("k", k)
    return ops.top_k(x, count, site.attrs["axis"], largest=bool(site.attrs.get("largest", 1)))


CONVERTERS: dict[str, Converter] = {
    "Einsum": lambda site, *operands: ops.einsum(site.attrs["equation"], *operands),
    "NonZero": plain(coordinates_of),
    "TopK": _top_k,
}
