"""Running Triton kernels on a GPU if there is one, and in Triton's interpreter if not."""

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

KERNEL_MODULES = ("indexing", "reverse", "cross", "cell_functions", "cell_sums")


@pytest.fixture
def kernel_modules():
    if importlib.util.find_spec("triton") is None:
        assert sys.platform != "linux", "Triton is missing: pip install 'opforge[gpu]'"
        pytest.skip("Triton has wheels for Linux only")
    return [importlib.import_module(f"opforge.kernels.gpu.{name}") for name in KERNEL_MODULES]


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    """Public calls take the routes of a GPU, on CPU tensors if there is none, and layers run on cuDNN in float32."""
    if device.type == "cpu":
        monkeypatch.setattr("opforge.arrays.torch.modes.is_host", lambda device: False)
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
        skip_idle_work(monkeypatch)
    return device


@pytest.fixture
def failing_assertion(device, monkeypatch):
    """A context that expects the assertion on lengths. CPU tensors get as far as it, as a card's do."""
    if device.type == "cuda":
        pytest.skip("a failed assertion leaves a card unusable for the rest of the process")
    monkeypatch.setattr("opforge.arrays.torch.checks.check_host_values", lambda *arguments: None)
    return functools.partial(pytest.raises, Exception, match="a length is outside")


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
    monkeypatch.setattr("opforge.kernels.gpu.launch.accepts", lambda x: True)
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
