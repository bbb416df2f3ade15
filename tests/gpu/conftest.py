"""Running Triton kernels on a GPU if there is one, and in Triton's interpreter if not."""

import importlib
import importlib.util
import sys

import pytest
import torch

from opforge.core import dispatch, plans

KERNEL_MODULES = ("indexing", "reverse", "cross")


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
    """Public calls take the routes of a GPU, on CPU tensors if there is none, and cuDNN computes in full float32."""
    if device.type == "cpu":
        monkeypatch.setattr("opforge.arrays.torch.modes.is_host", lambda device: False)
    # Expected values come from the NumPy references, so that the GPU's environment needs no Numba.
    monkeypatch.setattr(plans, "choose_kernel", lambda op, call: "only references are wanted")
    monkeypatch.setattr(dispatch, "_plans", plans.PlanCache())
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
    return device
