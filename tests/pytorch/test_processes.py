"""Training across processes: DistributedDataParallel, and DataLoader workers."""

import os
import subprocess
import sys

DISTRIBUTED = """
import datetime, sys
import torch, opforge.torch

rank, store = int(sys.argv[1]), sys.argv[2]
patience = datetime.timedelta(seconds=240)
torch.distributed.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
own_cells = lambda *sizes, **_: opforge.torch.Recurrent(torch.nn.GRUCell(3, 4), torch.nn.GRUCell(3, 4))
for cell in (opforge.torch.GRU, opforge.torch.LSTM, own_cells):
    torch.manual_seed(0)
    layer, x, lengths = cell(3, 4, 2, bidirectional=True), torch.randn(5, 4, 3), torch.tensor([5, 0, 2, 3])
    expected = torch.autograd.grad(layer(x, lengths=lengths)[0].sin().mean(), list(layer.parameters()))
    model, own = torch.nn.parallel.DistributedDataParallel(layer), slice(2 * rank, 2 * rank + 2)
    for step in range(2):
        model.zero_grad()
        model(x[:, own], lengths=lengths[own])[0].sin().mean().backward()
        torch.testing.assert_close([p.grad for p in layer.parameters()], expected)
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


def test_distributed_gradients_match_one_process(tmp_path):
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
