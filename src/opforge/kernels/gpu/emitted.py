"""Defining a kernel from emitted source, and launching it with little work for the host."""

import functools
import hashlib
import linecache
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opforge.kernels.gpu import cell_copies, cell_sums, collectives, functions
from opforge.kernels.gpu.launch import VECTOR

_dtype_of = operator.attrgetter("dtype")


class Kernel:
    """Triton examines every argument of every launch to choose a variant, which takes longer than the launch itself.

    No number's value shapes our kernels, so the variant is kept by the tensors' dtypes and alignments alone.
    """

    def __init__(self, text: str, **options: Any) -> None:
        # The default of this option depends on Triton's version.
        self.text, self.options = text, {"enable_fp_fusion": True, **options}
        self._variants: dict[tuple[Any, ...], Any] = {}

    @functools.cached_property
    def _function(self) -> Any:
        """Triton reads a kernel's source through `inspect`, which finds it in the line cache."""
        name = f"<opforge kernel {hashlib.sha256(self.text.encode()).hexdigest()[:16]}>"
        linecache.cache[name] = len(self.text), None, self.text.splitlines(keepends=True), name
        namespace = {**vars(functions), **vars(cell_copies), **vars(cell_sums), **vars(collectives)}
        exec(compile(self.text, name, "exec"), namespace, found := dict[str, Any]())
        (function,) = found.values()
        return function

    def __call__(self, grid: tuple[int, int, int], tensors: Sequence[Tensor], numbers: Sequence[int]) -> None:
        """The tensors are on the current device."""
        addresses = list(map(Tensor.data_ptr, tensors))
        alignments = [address % VECTOR for address in addresses]
        key = (tensors[0].get_device(), max(numbers) >> 31, *map(_dtype_of, tensors), *alignments)
        if (compiled := self._variants.get(key)) is not None:
            compiled[grid](*addresses, *numbers)
        else:
            compiled = self._function[grid](*tensors, *numbers, **self.options)
            # A number's width depends on its value, so only launches whose numbers all fit 32 bits are alike.
            self._variants[key] = None if key[1] else compiled


# Triton chooses the interpreter when a kernel is defined, so whoever changes that choice must clear this.
@functools.lru_cache(maxsize=1024)
def kernel(text: str, **options: Any) -> Kernel:
    return Kernel(text, **options)
