"""The processor's float32 multiply-add rate, with every operand in a register."""

import concurrent.futures
import time
from typing import Any

import numba
import numpy as np

import opforge as of
from opforge.kernels.cpu.runtime.processor import vector_unit
from opforge.kernels.cpu.runtime.source.vectors import load, store, view

_LANES = vector_unit().panel_bytes // 4
_CHAINS, _ROUNDS = 6, 20_000_000
_floats = view("float32", _LANES)


@numba.njit(nogil=True)
def _spin(memory: Any, rounds: int) -> None:
    p = _floats(_address(memory))
    k, a, b, c = load(p), load(p + _LANES), load(p + 2 * _LANES), load(p + 3 * _LANES)
    d, e, f = load(p + 4 * _LANES), load(p + 5 * _LANES), load(p + 6 * _LANES)
    for _ in range(rounds):
        a, b, c, d, e, f = a * k + k, b * k + k, c * k + k, d * k + k, e * k + k, f * k + k
    store(p, a + b + c + d + e + f)


@numba.extending.intrinsic
def _address(typing: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.bitcast(data, context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(array), emit


_times: list[float] = []


def peak_flops() -> float:
    """Measure on all threads, and return the best rate seen so far: the clock varies during a run."""
    threads = of.get_num_threads()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            buffers = np.full((threads, (_CHAINS + 1) * _LANES), 0.5, np.float32)
            start = time.perf_counter()
            list(pool.map(_spin, buffers, [_ROUNDS] * threads))
            _times.append(time.perf_counter() - start)
    return best_flops()


def best_flops() -> float:
    return 2 * of.get_num_threads() * _CHAINS * _LANES * _ROUNDS / min(_times, default=float("inf"))
