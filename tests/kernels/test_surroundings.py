"""The kernels in processes that are threaded, forked, confined or badly provisioned."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import joblib
import numpy as np
import pytest

import opforge as of
from opforge.ops.recurrent.cells import GRU_CELL
from opforge.ops.recurrent.samples import random_operands
from tests.kernels.processes import PRELUDE, finish, linux_only, run, start

several_cores = pytest.mark.skipif(
    sys.platform != "linux" or joblib.cpu_count() < 2, reason="needs two cores, and Linux's affinity"
)


def test_import_loads_only_numpy():
    loaded = run("import opforge; print(*sys.modules)").split()
    third_party = {name.partition(".")[0] for name in loaded} - set(sys.stdlib_module_names)
    assert {name for name in third_party if not name.startswith("_")} == {"numpy", "opforge"}
    assert not {"opforge.compiler", "opforge.kernels"} & set(loaded)


def test_eight_threads_at_once():
    operands = random_operands(GRU_CELL, list(range(24)), 24, 48, 48)
    program = of.compile(of.trace(lambda x: of.gru(x, *operands[1:7]), of.TensorType("float32", operands.x.shape)))

    def work(seed):
        x, wide = operands.x * (seed % 4), np.full((300, 2000), seed, np.int32).cumsum(1, np.int32)
        results, pullback = of.vjp(lambda x: of.gru(x, *operands[1:7]), x)
        return results, pullback(results), program(x), of.reverse(wide, 1)[:, 0]

    expected = [work(seed) for seed in range(24)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(work, range(24))), expected)


@linux_only
def test_dataloader_workers_after_the_parent_used_kernels(tmp_path):
    script = tmp_path / "loader.py"
    script.write_text(
        PRELUDE
        + textwrap.dedent("""
        from torch.utils.data import DataLoader, Dataset
        class Checks(Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return check()
        if __name__ == "__main__":
            check()
            for method in ("fork", "spawn"):
                loader = DataLoader(Checks(), num_workers=1, multiprocessing_context=method, timeout=120)
                assert all(loader)
        """)
    )
    subprocess.run([sys.executable, script], check=True, timeout=300, env={**os.environ, "OMP_NUM_THREADS": "2"})


@linux_only
def test_first_import_in_a_child_forked_after_pytorch_used_its_threads():
    script = """
    import signal, torch
    torch.ones(1 << 22).exp()
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(0 if check() else 1)
    print(os.waitpid(child, 0)[1])
    """
    assert run(script, OMP_NUM_THREADS="2") == "0"


@linux_only
def test_fork_while_another_thread_compiles(tmp_path):
    script = """
    import opforge as of, signal, threading, time
    threading.Thread(target=check).start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(of.reverse(np.arange(5, dtype=np.int16), 0).tolist() != [4, 3, 2, 1, 0])
    print(os.waitpid(child, 0)[1])
    """
    assert run(script, OPFORGE_CACHE_DIR=str(tmp_path)) == "0"


@pytest.mark.parametrize(
    "late",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), print(check()))).start()",
        "atexit.register(lambda: print(check()))",
    ],
)
@pytest.mark.parametrize("first", ["pass", "check()"])
def test_calls_after_the_main_thread_has_returned(first, late):
    assert run(f"import atexit, threading; {first}; {late}", OMP_NUM_THREADS=None) == "True"


def test_no_thread_can_be_started():
    script = """
    from opforge.kernels.cpu.runtime import pool
    pool._start_thread = lambda function, seat: -1
    print(check())
    """
    assert run(script, OMP_NUM_THREADS="3") == "True"


SHUFFLED = """
import opforge as of
assert of.reverse_sequence(np.arange(6, dtype="f").reshape(2, 3), [3, 2]).tolist() == [[2, 1, 0], [4, 3, 5]]
"""


@pytest.fixture(scope="module")
def usual_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    run(SHUFFLED, OPFORGE_CACHE_DIR=str(folder))
    return set(os.listdir(folder))


@pytest.mark.parametrize(
    ("variables", "before", "after"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, "", "assert numba.config.CPU_NAME == 'generic'"),
        ({"NUMBA_CPU_FEATURES": "-ssse3"}, "", ""),
        ({"NUMBA_DISABLE_JIT": "1"}, "", "assert numba.njit(check) is check"),
        ({"NUMBA_OPT": "0", "NUMBA_DEBUGINFO": "1", "NUMBA_BOUNDSCHECK": "1"}, "", ""),
        ({}, "numba.config.DISABLE_JIT = True", "assert numba.config.DISABLE_JIT"),
        ({"NUMBA_CPU_NAME": "generic"}, "numba.njit(lambda: 0)(); del os.environ['NUMBA_CPU_NAME']", ""),
    ],
)
@pytest.mark.thorough(but_every=2)
def test_numbas_settings_are_left_to_the_users_functions(variables, before, after, usual_files, tmp_path):
    run(f"import numba\n{before}{SHUFFLED}{after}", OPFORGE_CACHE_DIR=str(tmp_path), **variables)
    assert set(os.listdir(tmp_path)) == usual_files


def test_numbas_settings_file(usual_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".numba_config.yaml").write_text("disable_jit: 1\ncpu_name: generic\n")
    run(SHUFFLED, OPFORGE_CACHE_DIR="cache")
    assert set(os.listdir("cache")) == usual_files


def test_import_from_a_zip(usual_files, tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", Path(of.__file__).parents[1], "opforge")
    script = f"sys.path.insert(0, {archive!r}){SHUFFLED}print(of.__file__)"
    assert run(script, OPFORGE_CACHE_DIR=str(tmp_path / "cache"), NUMBA_DISABLE_JIT="1").startswith(archive)
    assert set(os.listdir(tmp_path / "cache")) == usual_files


def test_cache_is_shared_survives_damage_and_spares_numba(tmp_path):
    script, cache = "check(); print('numba' in sys.modules)", {"OPFORGE_CACHE_DIR": str(tmp_path)}
    assert "True" in [finish(process) for process in [start(script, **cache), start(script, **cache)]]
    (stored,) = tmp_path.glob("reverse.*")
    assert run(script, **cache) == "False"
    stored.write_bytes(stored.read_bytes()[:-100])
    assert run(script, **cache) == "True"
    assert run(script, **cache) == "False"


TRAINING = """
import opforge as of
from opforge.kernels.cpu.runtime import cache, children
compile, here = cache._compile, []
cache._compile = lambda name, variant: here.append(name) or compile(name, variant)
{before}
x, w = np.ones((1, 2, 1), np.float32), np.ones((1, 1, 1), np.float32)
y, pullback = of.vjp(lambda x: of.rnn(x, None, w, w, activation="relu")[0], x)
print(y.ravel().tolist(), pullback(x)[0].ravel().tolist(), *[name for name in here if name.endswith("ward")])
"""


def test_a_child_compiles_the_drivers_and_one_that_dies_is_not_missed(tmp_path):
    def trained(before="", threads="2"):
        return run(TRAINING.format(before=before), OPFORGE_CACHE_DIR=str(tmp_path), OMP_NUM_THREADS=threads)

    assert trained() == "[1.0, 2.0] [2.0, 1.0]"
    for before, threads in (("children._SCRIPT = 'raise SystemExit'", "2"), ("children.start = None", "1")):
        next(tmp_path.glob("backward.*")).unlink()
        assert trained(before, threads) == "[1.0, 2.0] [2.0, 1.0] backward.backward"


@linux_only
def test_a_compiling_child_ends_with_its_parent(tmp_path):
    script = """
    from opforge.kernels.cpu.runtime import cache, children
    children._SCRIPT = "import time; time.sleep(60)"
    cache.store_meanwhile(("pool.pool",))
    print(*[child.pid for child in children._children.values()])
    """
    assert not Path("/proc", str(int(run(script, OPFORGE_CACHE_DIR=str(tmp_path), OMP_NUM_THREADS="2")))).exists()


def test_cache_of_another_processor_or_version_is_not_used(tmp_path, monkeypatch):
    from opforge.kernels.cpu.runtime import cache

    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    sources, processor, *rest = cache._environment()
    others = [("older sources", processor, *rest), (sources, processor._replace(name="another"), *rest)]
    for number, environment in enumerate([(sources, processor, *rest), *others]):
        monkeypatch.setattr(cache, "_environment", lambda environment=environment: environment)
        monkeypatch.setattr(
            "opforge.kernels.cpu.runtime.source.compiler.compile_kernel", lambda *_, n=number: bytes([n])
        )
        assert cache.object_code("some.kernel", ()) == bytes([number])


def test_no_writable_folder(tmp_path):
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "home")
    assert run("print(check())", HOME=nowhere, XDG_CACHE_HOME=nowhere, OPFORGE_CACHE_DIR=None) == "True"


@linux_only
@pytest.mark.parametrize(("variable", "expected"), [(None, "1"), ("3", "3"), ("4,2", "4"), ("many", "1")])
def test_thread_count_follows_affinity_and_the_environment(variable, expected):
    script = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import opforge
    before = len(os.listdir("/proc/self/task"))
    check()
    print(opforge.get_num_threads(), 1 + len(os.listdir("/proc/self/task")) - before)
    """
    assert run(script, OMP_NUM_THREADS=variable).split() == [expected, expected]


@several_cores
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_a_main_thread_that_openmp_has_bound_still_counts_every_core(binding):
    script = """
    import opforge, torch
    bound = os.sched_getaffinity(0)
    print(opforge.get_num_threads(), check(), os.sched_getaffinity(0) == bound)
    """
    assert run(script, OMP_NUM_THREADS=None, **binding).split() == [str(joblib.cpu_count()), "True", "True"]


@several_cores
@pytest.mark.parametrize("binding", [None, "true"])
def test_thread_count_follows_a_containers_quota(binding):
    script = """
    import builtins, io, opforge, torch
    quota, opened, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
    builtins.open = lambda path, *a, **k: io.StringIO("50000 100000") if path == quota else opened(path, *a, **k)
    os.path.exists = lambda path: path == quota or exists(path)
    print(opforge.get_num_threads())
    """
    assert run(script, OMP_NUM_THREADS=None, OMP_PROC_BIND=binding) == "1"


def test_set_num_threads():
    before = of.get_num_threads()
    try:
        of.set_num_threads(5)
        assert of.get_num_threads() == 5
        for bad, error in ((0, ValueError), (1.5, TypeError)):
            with pytest.raises(error, match="set_num_threads"):
                of.set_num_threads(bad)
    finally:
        of.set_num_threads(before)


@linux_only
def test_memory_stays_flat_over_changing_shapes():
    script = """
    import opforge as of
    def resident():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    program = of.compile(of.trace(lambda x: of.reverse(x, 1), of.TensorType("float32", ("B", "T"))))
    data, w = np.zeros(1 << 20, np.float32), np.zeros((1, 3, 1), np.float32)
    def calls(first, last):
        for i in range(first, last):
            x = data[: (i % 211 + 1) * (i // 211 + 40)].reshape(i % 211 + 1, -1)
            of.reverse_sequence(x, np.zeros(len(x), np.int64)), of.reshape(x, (-1,)), program(x), of.reverse(x, 1)
            if i % 5 == 0:
                of.gru(x[..., None], np.zeros(len(x), np.int64), w, w)
    calls(0, 4000)
    before = resident()
    calls(4000, 28_000)
    print(resident() - before)
    """
    assert int(run(script, OMP_NUM_THREADS="1")) < 8 << 20
