"""Training across processes: DistributedDataParallel, FSDP2, and DataLoader workers."""

import os
import subprocess
import sys

DISTRIBUTED = """
import datetime, itertools, sys, warnings
import torch, opforge.torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

warnings.filterwarnings("error", ".*is not fused")
rank, store = int(sys.argv[1]), sys.argv[2]
patience = datetime.timedelta(seconds=240)
torch.distributed.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
mesh = init_device_mesh("cpu", (2,))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.GRU(3, 4, 2, bidirectional=True), torch.nn.LSTM(8, 3)])
        self.layers.append(opforge.torch.Recurrent(torch.nn.GRUCell(3, 4)))
        self.decay = torch.nn.Parameter(torch.rand(4, 4) / 2)

    def forward(self, x, lengths):
        for layer in self.layers:
            x = layer(x, lengths=lengths)[0]

        def step(memory, x):
            return memory * self.decay + x[:, :, None] * x[:, None], memory.sum(1)

        x = x + 0.1 * opforge.torch.scan(step, x.new_zeros(x.shape[1], 4, 4), x)[1]
        return (x - 1).square().mean()

class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.rate = torch.nn.Linear(3, 3), torch.nn.Parameter(torch.rand(3))

    def forward(self, x):
        level, levels = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            level = torch.sinh(self.rate / 2) * level + torch.tanh(self.inner(x[t])) / 4
            levels.append(level)
        return torch.stack(levels)

class Looping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.decay = torch.nn.ModuleList([Smoother(), Smoother()]), torch.nn.Parameter(torch.rand(3))

    def forward(self, x, lengths):
        for layer in self.layers:
            x = layer(x)
        total = torch.zeros_like(x[0])
        for frame in x:
            total = torch.sinh(self.decay / 2) * total + frame / 4
        return (total - 1).square().mean()

def sharded(model):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model

def sharded_at_root(model):
    return fully_shard(model, mesh=mesh)

def losses(model, rows, steps=5, rate=2.0):
    torch.manual_seed(1)
    x, lengths = torch.randn(steps, 4, 3), torch.tensor([5, 0, 2, 3])
    optimizer, found = torch.optim.SGD(model.parameters(), rate), []
    for step in range(4):
        optimizer.zero_grad()
        found.append(model(x[:, rows], lengths[rows]))
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()

def shared_losses(model, *options):
    total = losses(model, slice(2 * rank, 2 * rank + 2), *options)
    torch.distributed.all_reduce(total)
    return total / 2

def new(kind):
    torch.manual_seed(0)
    return kind()

def steps_in_python(model):
    # Each step that runs as written calls `sinh` once.
    calls = []
    sys.setprofile(lambda frame, event, function: calls.append(event == "c_call" and function is torch.sinh))
    loss = model(torch.randn(STEPS, 2, 3), None)
    sys.setprofile(None)
    # FSDP shards the root's parameters again only in the backward pass.
    loss.backward()
    return sum(calls)

replicated = torch.nn.parallel.DistributedDataParallel
expected = losses(opforge.torch.convert(new(Model)), slice(None))
assert expected[-1] < 0.9 * expected[0]
for wrap in (replicated, sharded):
    torch.testing.assert_close(shared_losses(wrap(opforge.torch.convert(new(Model)))), expected)

STEPS, RATE, fuse = 40, 1.0, opforge.torch.fuse
plain = new(Looping)
expected, later = (losses(plain, slice(None), STEPS, RATE) for _ in range(2))
assert later[-1] < 0.9 * expected[0]
for wrap, fuses_first in itertools.product((replicated, sharded, sharded_at_root), (True, False)):
    print(f"{wrap.__name__}, {fuses_first=}", flush=True)
    model = wrap(fuse(new(Looping))) if fuses_first else fuse(wrap(new(Looping)))
    torch.testing.assert_close(shared_losses(model, STEPS, RATE), expected)
    steps_in_python(model)
    assert steps_in_python(model) < STEPS / 2
    model = opforge.torch.revert(model)
    torch.testing.assert_close(shared_losses(model, STEPS, RATE), later)
    assert steps_in_python(model) == 3 * STEPS
torch.distributed.destroy_process_group()
"""

LOADER = """
import torch, opforge as of

def collate(rows):
    x = torch.stack(rows)
    return of.reverse_sequence(x, [x.shape[1]] * len(x))

if __name__ == "__main__":
    data = list(torch.randn(16, 512, 512))
    expected = collate(data)
    torch.testing.assert_close(expected, torch.stack(data).flip(1))
    for method in ("fork", "spawn"):
        options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
        loader = torch.utils.data.DataLoader(data, 8, collate_fn=collate, **options)
        assert torch.equal(torch.cat(list(loader)), expected)
"""


def test_two_processes_give_the_losses_of_one(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    # `fuse` needs the source of a loop, which `python -c` does not keep.
    (tmp_path / "worker.py").write_text(DISTRIBUTED, encoding="utf-8")
    command = [sys.executable, tmp_path / "worker.py"]
    workers = [subprocess.Popen([*command, str(rank), tmp_path / "store"], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def test_loader_workers_after_the_parent_has_used_the_kernels(tmp_path):
    (tmp_path / "loader.py").write_text(LOADER, encoding="utf-8")
    subprocess.run([sys.executable, tmp_path / "loader.py"], check=True, timeout=300)
