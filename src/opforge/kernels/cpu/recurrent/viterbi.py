"""Planning `viterbi`: each thread decodes whole rows."""

import numpy as np

from opforge.core import dtypes, threads
from opforge.core.plans import Call, Runner
from opforge.core.types import Array
from opforge.kernels.cpu.runtime.launch import kernel

ELEMENTS = ("float32", "float64")
_SUMS_PER_PART = 1 << 17


def plan_viterbi(call: Call) -> Runner | str:
    rows, steps, tags = call.inputs[0].shape
    element = dtypes.name_of(call.inputs[0].dtype)
    if element not in ELEMENTS:
        return f"there is no kernel for {element}"
    code, plan = kernel("viterbi.viterbi", element), np.array([rows, steps, tags], np.int64)
    most_parts = max(min(rows, rows * steps * tags * tags // _SUMS_PER_PART), 1)

    def run(emissions: Array, lengths: Array, transitions: Array, first: Array, last: Array) -> Array:
        pool = threads.get_num_threads()
        parts, path = min(pool, most_parts), np.zeros((rows, steps), np.int64)
        scores = [np.require(x, element, ("C", "A")) for x in (emissions, transitions, first, last)]
        totals = np.empty((parts, steps, tags), element)
        code.run((plan, lengths.astype(np.int64), path, totals, *scores), parts, pool)
        return path

    return run
