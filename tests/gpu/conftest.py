"""Running Triton kernels on a GPU if there is one, and in Triton's interpreter if not."""

import collections
import dataclasses
import functools
import importlib
import importlib.util
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from opforge.core import dispatch, plans
from opforge.core.files import cache_file
from tests.gpu.watching import watch_memory

KERNEL_MODULES = ("indexing", "reverse", "cross", "functions", "collectives", "cell_copies", "cell_sums")
CPU_KERNELS = plans.choose_kernel if importlib.util.find_spec("numba") else None


@pytest.fixture
def kernel_modules():
    if importlib.util.find_spec("triton") is None:
        assert sys.platform != "linux", "Triton is missing: pip install 'opforge[gpu]'"
        pytest.skip("Triton has wheels for Linux only")
    yield [importlib.import_module(f"opforge.kernels.gpu.{name}") for name in KERNEL_MODULES]
    # The next test may define them for the interpreter, or for another card.
    from opforge.kernels.gpu import cell_passes, emitted, resident

    for clear in (emitted.kernel.cache_clear, cell_passes._kernels.cache_clear, resident._plans.clear):
        clear()
    resident._is_sound.clear()


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    """Public calls take the routes of a GPU, on CPU tensors if there is none, and layers run on cuDNN in float32."""
    if device.type == "cpu":
        monkeypatch.setattr("opforge.arrays.torch.modes.is_host", lambda device: False)
        monkeypatch.setattr("opforge.torch.layers.repeats.find", lambda key: None)
    # Expected values come from the NumPy references, so that the GPU's environment needs no Numba.
    monkeypatch.setattr(plans, "choose_kernel", lambda op, call: "only references are wanted")
    monkeypatch.setattr(dispatch, "_plans", plans.PlanCache())
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", "unfused")
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    return device


@pytest.fixture
def triton_device(device, kernel_modules, monkeypatch):
    """Triton chooses the interpreter when a kernel is defined, so each is defined again for the length of one test."""
    import triton

    if device.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        for module in kernel_modules:
            for name, kernel in list(vars(module).items()):
                if isinstance(kernel, triton.JITFunction):
                    monkeypatch.setattr(module, name, triton.jit(kernel.fn))
        # Triton's own were defined too early, and interpreting them would change its compiler for good.
        tl = triton.language
        monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
        monkeypatch.setattr(tl, "max", lambda x, axis=None: tl.reduce(x, axis, tl.standard._elementwise_max))
        monkeypatch.setattr(tl, "min", lambda x, axis: tl.reduce(x, axis, tl.standard._elementwise_min))
        monkeypatch.setattr(tl, "cumsum", lambda x, axis: tl.associative_scan(x, axis, tl.standard._sum_combine))
        skip_idle_work(monkeypatch)
        keep_comparisons_bool(monkeypatch)
    return device


@pytest.fixture
def card(triton_device, as_on_a_gpu, monkeypatch, tmp_path):
    """Loops run fused. In the interpreter, every load and store must lie within a tensor that the kernel was given."""
    from opforge.kernels.gpu import cell_routes

    monkeypatch.delenv("OPFORGE_GPU_ROUTE")
    monkeypatch.setattr(cell_routes, "cache_file", lambda *parts: tmp_path / cache_file(*parts).name)
    monkeypatch.setattr(cell_routes, "_chosen", plans.PlanCache())
    if CPU_KERNELS:
        monkeypatch.setattr(plans, "choose_kernel", CPU_KERNELS)
    if triton_device.type == "cpu":
        watch_memory(monkeypatch)
    return triton_device


@pytest.fixture
def launches(kernel_modules, monkeypatch):
    """The grids of all launches of emitted kernels, by the kernel's name."""
    from opforge.kernels.gpu.emitted import Kernel

    grids, launch = collections.defaultdict(list), Kernel.__call__

    def noted(kernel, grid, *arguments):
        grids[re.search(r"def (\w+)", kernel.text)[1]].append(grid)
        launch(kernel, grid, *arguments)

    monkeypatch.setattr(Kernel, "__call__", noted)
    return grids


@pytest.fixture
def failing_assertion(device, monkeypatch):
    """A context that expects the assertion on lengths. CPU tensors get as far as it, as a card's do."""
    if device.type == "cuda":
        pytest.skip("a failed assertion leaves a card unusable for the rest of the process")
    monkeypatch.setattr("opforge.arrays.torch.checks.check_host_values", lambda *arguments: None)
    return functools.partial(pytest.raises, Exception, match="a length is outside")


def keep_comparisons_bool(monkeypatch):
    """The interpreter labels a comparison with its operands' type, and so broadcasts a lone one as that type."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def labelled(builder, *arguments, binary_op=InterpreterBuilder.binary_op):
        result = binary_op(builder, *arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    monkeypatch.setattr(InterpreterBuilder, "binary_op", labelled)


def skip_idle_work(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # The interpreter patches its whole language again for each call within a kernel, although the launch has done so.
    monkeypatch.setattr(InterpretedFunction, "__call__", lambda self, *args, **named: self.rewrite()(*args, **named))
    # It also repeats integer arithmetic in 64 bits, for an assertion that is made only in debug mode.
    if not (options := interpreter_builder.options).debug:
        monkeypatch.setattr(interpreter_builder, "options", dataclasses.replace(options, sanitize_overflow=False))


@pytest.fixture
def compiling_for(kernel_modules, monkeypatch):
    """Triton gets a driver that names a card and launches nothing. The list that is returned fills with its kernels."""
    import triton
    from triton.backends.compiler import GPUTarget

    compiled = []

    def compile_only(kernel, grid):
        return lambda *args, **keywords: compiled.append(kernel.warmup(*args, grid=grid, **keywords))

    def compiling_for(capability):
        card = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=functools.partial(GPUTarget, "cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", card)
        compiled.clear()
        return compiled

    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    monkeypatch.setattr("opforge.kernels.gpu.launch.supports", lambda device: True)
    return compiling_for


@pytest.fixture
def resources(tmp_path):
    """A compiled kernel's registers, and its bytes of stack and of local memory."""
    from triton import knobs

    def resources(kernel):
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", listing)}

    return resources
