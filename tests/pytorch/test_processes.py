"""Training across processes: DistributedDataParallel, FSDP2, and DataLoader workers."""

import os
import subprocess
import sys

DISTRIBUTED = """
import datetime, sys
import torch, opforge.torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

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

def sharded(model):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model

def losses(wrap, rows):
    torch.manual_seed(0)
    model, x, lengths = wrap(opforge.torch.convert(Model())), torch.randn(5, 4, 3), torch.tensor([5, 0, 2, 3])
    optimizer, found = torch.optim.SGD(model.parameters(), 2.0), []
    for step in range(4):
        optimizer.zero_grad()
        found.append(model(x[:, rows], lengths[rows]))
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()

expected = losses(lambda model: model, slice(None))
assert expected[-1] < 0.9 * expected[0]
for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
    total = losses(wrap, slice(2 * rank, 2 * rank + 2))
    torch.distributed.all_reduce(total)
    torch.testing.assert_close(total / 2, expected)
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
    command = [sys.executable, "-c", DISTRIBUTED]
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
