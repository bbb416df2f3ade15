"""Settings for the tests and the doctests."""

import collections
import functools
import gc
import importlib.metadata
import importlib.util
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings

# OpenVINO and ONNX Runtime send usage events unless these are set.
os.environ["CI"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A worker's idle threads would otherwise spin on the core that the other worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Otherwise glibc keeps handing memory back to the system, and faulting it in again.
os.environ.setdefault("MALLOC_TOP_PAD_", str(64 << 20))
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))

# With these XLA compiles the tests' small programs in a fraction of the time. It aborts on a flag that it has dropped.
XLA_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if importlib.util.find_spec("jaxlib") and importlib.metadata.version("jaxlib").startswith("0.10."):
    XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))

# Collecting doctests imports every module.
collect_ignore = [] if importlib.util.find_spec("triton") else ["src/opforge/kernels/gpu"]

# Shrinking a failure would compile kernels for minutes.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, phases=[Phase.generate])
settings.load_profile("seeded")


# Tracers make millions of small objects, and at the usual thresholds the collector keeps walking through them.
gc.set_threshold(1_000_000)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that are marked `thorough`")


def pytest_collection_modifyitems(config, items):
    seen = collections.Counter()

    def is_wanted(item):
        if (mark := item.get_closest_marker("thorough")) is None or config.getoption("thorough"):
            return True
        seen[item.function] += 1
        return "but_every" in mark.kwargs and (seen[item.function] - 1) % mark.kwargs["but_every"] == 0

    wanted = list(map(is_wanted, items))
    config.hook.pytest_deselected(items=[item for item, flag in zip(items, wanted, strict=True) if not flag])
    items[:] = [item for item, flag in zip(items, wanted, strict=True) if flag]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    from opforge.core import first_use

    item.runtest = functools.partial(first_use.with_room, item.runtest)


def pytest_runtest_logstart():
    """What earlier tests have left alive is mostly imports and caches, so the collector looks at it only once."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Triton reports its objects as leaked if they are still frozen when Python ends."""
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchscript"):
        import torch

        if not hasattr(torch.jit, "script"):
            pytest.skip(f"PyTorch {torch.__version__} has no TorchScript")


@pytest.fixture(scope="session")
def external_data():
    """The folder of third-party models and text, which is not part of the project."""
    if "OPFORGE_TEST_DATA" not in os.environ:
        pytest.skip("OPFORGE_TEST_DATA does not name a folder with models/real and data")
    return Path(os.environ["OPFORGE_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True)
def kernels_required(request):
    """A test marked `arm` would prove nothing if NumPy's reference stood in for its kernels."""
    if not request.node.get_closest_marker("arm"):
        yield
        return
    from opforge.core import plans
    from tests.kernels.guarded import forget_plans

    choose, choices = plans.choose_kernel, []

    def recording(op, call):
        choice = choose(op, call)
        if op.kernel and all(x.size for x in call.inputs):
            choices.append(f"{op.name}: {choice}" if isinstance(choice, str) else "kernel")
        return choice

    forget_plans()
    with mock.patch.object(plans, "choose_kernel", recording):
        yield
    assert set(choices) == {"kernel"}
