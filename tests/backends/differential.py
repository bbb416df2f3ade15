"""Random programs run eagerly, on every backend and from both kinds of file.

The suite checks a few. For more: `python -m tests.backends.differential FIRST_SEED COUNT`.
"""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

import opforge as of
from opforge.core.errors import BoundsError
from tests.backends.random_graphs import TRIAL, make_inputs, random_program, trace

PROGRAMS = ("native", "openvino", "onnxruntime")
ROUTES = (*PROGRAMS, "xml", "onnx")
# One program meets these in turn, because runtimes keep buffers and shapes from call to call.
SIZES = [(2, 4), (5, 7), (5, 7), (1, 1), (3, 2), (6, 12), (0, 3), (2, 0), (1, 5), (4, 1), (5, 7)]
# The tolerance of whole models, as a share of the largest value on the way.
TOLERANCE = 1e-4
# The manual lets a runtime drop a NaN after these.
_LAYERS = ("@", "conv", "gru", "lstm")


@np.errstate(all="ignore")
def check_program(program, seed, routes=ROUTES):
    # Imported late, so that `main` can turn off usage events first.
    from tests.backends.routes import runner

    rng = np.random.default_rng(seed)
    fixed = [{}, {}, {}, {}, {}, {"B": TRIAL["B"]}, {"T": TRIAL["T"]}, TRIAL][rng.integers(8)]
    graph = trace(program, fixed)
    calls = []
    for rows, steps in SIZES:
        arrays = make_inputs({"B": rows, "T": steps} | fixed, rng)
        calls.append([arrays[name] for name in program.inputs])
    native = of.compile(graph)
    outcomes = [_outcome(program, native, inputs) for inputs in calls]
    for route in routes:
        copies, kept = [[x.copy() for x in inputs] for inputs in calls], []
        note = f"seed {seed}, {route}, sizes fixed: {fixed}"
        try:
            run = native if route == "native" else runner(graph, route)
            for inputs, (expected, between) in zip(copies, outcomes, strict=True):
                note = f"seed {seed}, {route}, sizes fixed: {fixed}, shapes {[x.shape for x in inputs]}"
                results = _check_call(program, route, run, inputs, expected, between)
                if results is None:
                    run, results = runner(graph, route), []
                kept.append((results, *_contents([results])))
            note = f"seed {seed}, {route}: a call changed an input, or an earlier result"
            assert _contents(copies) == _contents(calls)
            assert _contents([results for results, _ in kept]) == [contents for _, contents in kept]
        except Exception as error:
            error.add_note(f"{note}\n{program}")
            raise


def _contents(groups):
    return [[x.tobytes() for x in arrays] for arrays in groups]


def _outcome(program, native, inputs):
    """The outputs, or the error for inputs that must be refused, and the values on the way."""
    try:
        values = program.values(*inputs)
    except (of.OpforgeError, IndexError, ValueError):
        # Tracing settles some of what is ambiguous eagerly, such as a -1 beside a size of 0.
        try:
            results = native(*inputs)
        except of.OpforgeError as error:
            return error, []
        return results, [np.empty(0), *results]
    return [np.asarray(values[name]) for name in program.outputs], [np.asarray(y) for y in values.values()]


def _check_refusal(run, inputs, error):
    try:
        results = run(*inputs)
    except of.OpforgeError:
        return
    # Like any dead code, a gather goes unchecked if only an empty result reads it.
    assert isinstance(error, BoundsError) and not all(y.size for y in results), f"expected an error: {error}"


def _check_call(program, route, run, inputs, expected, between):
    """The results, or None if a file's runtime has failed and cannot be trusted again."""
    if isinstance(expected, of.OpforgeError):
        if route in PROGRAMS:
            _check_refusal(run, inputs, expected)
        return []
    try:
        results = run(*inputs)
    except Exception:
        # The manual lets a runtime raise where a file pools an empty tensor.
        if route in PROGRAMS or "pool" not in str(program) or all(y.size for y in between):
            raise
        return None
    floats = [y for y in between if y.dtype.kind == "f"]
    scale = max([1, *(np.abs(y[np.isfinite(y)]).max(initial=0) for y in floats)])
    may_drop_nan = route != "native" and any(layer in str(program) for layer in _LAYERS)
    comparable = not may_drop_nan or all(np.isfinite(y).all() for y in floats)
    for name, result, wanted in zip(program.outputs, results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), f"{name} is {result.dtype}{result.shape}"
        if result.tobytes() == wanted.tobytes():
            continue
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted, err_msg=name)
        elif comparable:
            np.testing.assert_allclose(result, wanted, rtol=0, atol=TOLERANCE * scale, err_msg=name)
    return results


def _report(seed):
    try:
        check_program(random_program(seed), seed)
    except Exception as error:
        return "".join(traceback.format_exception_only(error))
    return ""


def main(first, count):
    """Checks run in a child process, so that a crash is reported like any other failure."""
    # OpenVINO and ONNX Runtime send usage events unless these are set.
    os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")
    pool, failures = None, 0
    for seed in range(first, first + count):
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            report = pool.submit(_report, seed).result()
        except BrokenProcessPool:
            pool, report = None, f"seed {seed} ended the process\n{random_program(seed)}\n"
        if report:
            failures += 1
            print(report, flush=True)
    print(f"{failures} of {count} graphs failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
